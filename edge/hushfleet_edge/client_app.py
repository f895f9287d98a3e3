"""The ClientApp that Flower loads. It is installed with the agent, and never sent by the cloud."""

from hushfleet_edge.training.handlers import build_app

app = build_app()
