"""Between gRPC and the services: who is calling, whether they may, and how errors go back."""

import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hushfleet.access import certificates
from hushfleet.access.certificates import Identity, Role
from hushfleet.errors import Error, UnknownKey

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

log = logging.getLogger(__name__)

_FACTORIES: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


@dataclass(frozen=True)
class Call:
    caller: Identity
    send: Callable[[Message], Awaitable[None]]  # for methods that stream their replies


def allow(*roles: Role) -> Callable[[Handler], Handler]:
    """Name who may call a method. The server does not start if a method lacks this."""

    def mark(handler: Handler) -> Handler:
        vars(handler)["roles"] = roles
        return handler

    return mark


def handlers(service: ServiceDescriptor, methods: object, authority: bytes) -> Any:
    """Serve each RPC with the method of the same name in snake case."""

    def bind(method: MethodDescriptor) -> Any:
        handler = getattr(methods, re.sub(r"\B(?=[A-Z])", "_", method.name).lower())
        return _FACTORIES[method.client_streaming, method.server_streaming](
            _guarded(method.name, handler, handler.roles, authority),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )

    bound = {method.name: bind(method) for method in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, bound)


def _guarded(
    name: str, handler: Callable[..., Awaitable[Any]], roles: tuple[Role, ...], authority: bytes
) -> Callable[..., Awaitable[Any]]:
    async def serve(request: object, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            [certificate] = context.auth_context()["x509_pem_cert"]
            caller = certificates.identify(certificate, authority)
            if caller.role in roles:
                return await handler(request, Call(caller, context.write))
            code, details = grpc.StatusCode.PERMISSION_DENIED, f"{caller.role}s may not call {name}"
        except UnknownKey as error:
            code, details = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        except Error as error:
            code, details = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except Exception:
            log.exception("%s failed", name)
            code, details = grpc.StatusCode.INTERNAL, "it failed; see its log"
        return await context.abort(code, details)

    return serve
