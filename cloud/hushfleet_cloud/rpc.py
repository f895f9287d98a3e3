"""Between gRPC and the services: who is calling, whether they may, and how errors go back."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from hushfleet import transport
from hushfleet.access.member_config import NO_REVOCATIONS, RevocationList
from hushfleet.access.pki import certificates
from hushfleet.access.pki.certificates import Identity, Role
from hushfleet.support import logs
from hushfleet.support.errors import Error, InputError, Overloaded, Refused, Unreachable
from hushfleet_cloud import metrics
from hushfleet_cloud.limits import OPEN_CALLS, Slots
from hushfleet_cloud.store import OUTAGES, Store
from hushfleet_cloud.store.bucket import BucketOutage

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

log = logging.getLogger(__name__)

_CODES: dict[type[Error], grpc.StatusCode] = {
    Unreachable: grpc.StatusCode.UNAVAILABLE,
    **{kind: code for code, kind in transport.STATUS_ERRORS.items()},
}
# Characters. Each can take 12 bytes in a trailer, and clients drop trailers of over 8 KiB.
_MAX_DETAILS = 600


@dataclass(frozen=True)
class Call:
    """What a service's method is given besides its request."""

    caller: Identity
    send: Callable[[Message], Awaitable[None]]  # for methods that stream their replies


def allow(*roles: Role) -> Callable[[Handler], Handler]:
    """Name who may call a method. The server does not start if a method lacks this."""

    def mark(handler: Handler) -> Handler:
        vars(handler)["roles"] = roles
        return handler

    return mark


class AuthInterceptor:
    """Identifies the caller of every RPC, and admits only the roles that its method allows."""

    def __init__(self, authority: bytes, store: Store) -> None:
        self._authority = authority
        self._store = store
        self._revocation_list = NO_REVOCATIONS
        self._open: dict[asyncio.Timeout, Identity] = {}  # each call's cut-off, and its caller
        self._slots = Slots(each=OPEN_CALLS)

    def enforce(self, revocation_list: RevocationList) -> None:
        """Refuse revoked callers from now on, and cut off their open calls."""
        self._revocation_list = revocation_list
        for cut_off, caller in self._open.items():
            if revocation_list.refuses(caller) and not cut_off.expired():
                cut_off.reschedule(0)

    def handlers(
        self, proto: ModuleType, methods: object, active: Callable[[], bool] = lambda: True
    ) -> Any:
        """Serve each RPC with the method of the same name in snake case, while `active`."""

        def bind(method: MethodDescriptor) -> Any:
            handler = getattr(methods, re.sub(r"\B(?=[A-Z])", "_", method.name).lower())
            roles = handler.roles
            kind = GetMessageClass(method.input_type)

            async def serve(received: AsyncIterator[bytes], context: Context) -> Any:
                async with _answering(method.name, context):
                    [certificate] = context.auth_context()["x509_pem_cert"]
                    caller = certificates.identify(certificate, self._authority)
                    async with self._admitted(caller, method.name, roles):
                        if not active():
                            raise Unreachable("another replica serves this")
                        requests = (_parsed(kind, data) async for data in received)
                        request = requests if method.client_streaming else await _first(requests)
                        return await handler(request, Call(caller, context.write))

            # To gRPC every request is a stream, which is the same on the wire. It would take in
            # the whole of a unary request before we could refuse the caller.
            make_handler = (
                grpc.stream_stream_rpc_method_handler
                if method.server_streaming
                else grpc.stream_unary_rpc_method_handler
            )
            serialize = GetMessageClass(method.output_type).SerializeToString
            return make_handler(serve, response_serializer=serialize)

        [service] = proto.DESCRIPTOR.services_by_name.values()
        bound = {method.name: bind(method) for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, bound)

    @asynccontextmanager
    async def _admitted(
        self, caller: Identity, name: str, roles: tuple[Role, ...]
    ) -> AsyncIterator[None]:
        """Run a call until it ends or its caller is revoked. A refusal is noted for audit."""
        if caller.role in roles and not self._revocation_list.refuses(caller):
            cut_off = asyncio.timeout(None)
            try:
                async with cut_off:
                    self._open[cut_off] = caller
                    with self._slots.taken(caller.name):
                        yield
                return
            except TimeoutError:
                if not cut_off.expired():
                    raise
            finally:
                del self._open[cut_off]
        revoked = self._revocation_list.refuses(caller)
        reason = "the certificate is revoked" if revoked else f"{caller.role}s may not call {name}"
        await asyncio.to_thread(
            self._store.activity.note_event, caller.name, f"refused {name}: {reason}"
        )
        raise Refused(f"{caller.name} is refused: {reason}")


@asynccontextmanager
async def _answering(name: str, context: Context) -> AsyncIterator[None]:
    """Count the call, and turn an error into its status."""
    code = grpc.StatusCode.CANCELLED
    try:
        yield
        code = grpc.StatusCode.OK
    except Error as error:
        code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
        await context.abort(code, str(error)[:_MAX_DETAILS])
    except OUTAGES as error:
        log.error("%s failed: %s", name, logs.first_line(error))
        # Another replica may reach the database. A device that loses only the object store keeps
        # its connection, for its reports.
        is_bucket = isinstance(error, BucketOutage)
        code = _CODES[Overloaded if is_bucket else Unreachable]
        await context.abort(code, f"its {'object store' if is_bucket else 'database'} is away")
    except Exception:
        log.exception("%s failed", name)
        code = grpc.StatusCode.INTERNAL
        await context.abort(code, "it failed; see its log")
    finally:
        metrics.CALLS.labels(name, code.name).inc()


def _parsed(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the request is not a {kind.__name__}") from None


async def _first(requests: AsyncIterator[Message]) -> Message:
    if (request := await anext(requests, None)) is None:
        raise InputError("the call has no request")
    return request
