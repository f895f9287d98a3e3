"""Between gRPC and the services: who is calling, whether they may, and how errors go back."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hushfleet import link
from hushfleet.access import certificates
from hushfleet.access.certificates import Identity, Role
from hushfleet.access.terms import NO_ROSTER, Roster
from hushfleet.errors import Error, Refused, Unreachable
from hushfleet_cloud import metrics
from hushfleet_cloud.store import Store

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

log = logging.getLogger(__name__)

_CODES: dict[type[Error], grpc.StatusCode] = {
    Unreachable: grpc.StatusCode.UNAVAILABLE,
    **{kind: code for code, kind in link.STATUS_ERRORS.items()},
}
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


class Gate:
    """Every call passes through here."""

    def __init__(self, authority: bytes, store: Store) -> None:
        self._authority, self._store = authority, store
        self._roster = NO_ROSTER
        self._open: dict[asyncio.Timeout, Identity] = {}  # each call's cut-off, and its caller

    def enforce(self, roster: Roster) -> None:
        self._roster = roster
        for cut_off, caller in self._open.items():
            if roster.refuses(caller) and not cut_off.expired():
                cut_off.reschedule(0)

    def handlers(
        self, service: ServiceDescriptor, methods: object, active: Callable[[], bool] = lambda: True
    ) -> Any:
        """Serve each RPC with the method of the same name in snake case, while `active`."""

        def bind(method: MethodDescriptor) -> Any:
            handler = getattr(methods, re.sub(r"\B(?=[A-Z])", "_", method.name).lower())
            roles = handler.roles

            async def serve(request: object, context: Context) -> Any:
                return await self._serve(method.name, handler, roles, active, request, context)

            return _FACTORIES[method.client_streaming, method.server_streaming](
                serve,
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )

        bound = {method.name: bind(method) for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, bound)

    async def _serve(
        self,
        name: str,
        handler: Callable[..., Awaitable[Any]],
        roles: tuple[Role, ...],
        active: Callable[[], bool],
        request: object,
        context: Context,
    ) -> Any:
        code, details = grpc.StatusCode.OK, ""
        try:
            [certificate] = context.auth_context()["x509_pem_cert"]
            caller = certificates.identify(certificate, self._authority)
            async with self._admitted(caller, name, roles):
                if not active():
                    raise Unreachable("another replica serves this")
                return await handler(request, Call(caller, context.write))
        except Error as error:
            code, details = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT), str(error)
        except Exception:
            log.exception("%s failed", name)
            code, details = grpc.StatusCode.INTERNAL, "it failed; see its log"
        finally:
            metrics.CALLS.labels(name, code.name).inc()
        return await context.abort(code, details)

    @asynccontextmanager
    async def _admitted(
        self, caller: Identity, name: str, roles: tuple[Role, ...]
    ) -> AsyncIterator[None]:
        if caller.role in roles and not self._roster.refuses(caller):
            cut_off = asyncio.timeout(None)
            try:
                async with cut_off:
                    self._open[cut_off] = caller
                    yield
                return
            except TimeoutError:
                if not cut_off.expired():
                    raise
            finally:
                del self._open[cut_off]
        revoked = self._roster.refuses(caller)
        reason = "the certificate is revoked" if revoked else f"{caller.role}s may not call {name}"
        await asyncio.to_thread(
            self._store.fleet.note_event, caller.name, f"refused {name}: {reason}"
        )
        raise Refused(f"{caller.name} is refused: {reason}")
