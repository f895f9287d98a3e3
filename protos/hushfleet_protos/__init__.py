"""The gRPC protocol, package hushfleet.v1. Run `make stubs` after changing a .proto file."""
