"""A party's connection to the cloud. gRPC's errors become Hushfleet's here, and nowhere else."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

import grpc

from hushfleet.access.pki.certificates import cloud_name
from hushfleet.access.pki.credentials import Credentials
from hushfleet.support.errors import (
    CloudError,
    Interrupted,
    Overloaded,
    Refused,
    Rejected,
    UnknownKey,
    Unreachable,
)
from hushfleet_protos.devices_pb2_grpc import DevicesStub
from hushfleet_protos.inference_pb2_grpc import InferenceStub
from hushfleet_protos.members_pb2_grpc import MembersStub
from hushfleet_protos.reading_pb2_grpc import ReadingStub
from hushfleet_protos.releases_pb2 import ReleaseQuery
from hushfleet_protos.releases_pb2_grpc import ReleasesStub
from hushfleet_protos.training_pb2_grpc import TrainingStub
from hushfleet_protos.verification_pb2_grpc import VerificationStub

PROTOCOL = 2
KEY_CHUNK_BYTES = 2**16  # the cloud gives up on an upload if one message takes minutes
SMALLEST_PIECE_BYTES = 2**13  # of a key or a release that travels in several calls
MAX_MESSAGE_BYTES = 64 * 2**20
CALL_TIMEOUT_S = 120
BULK_TIMEOUT_S = 3600  # for a release or the owner's changes, on a slow link

# For both ends. Pings keep a quiet connection alive through routers and balancers, and find one
# that has died. The connection that carries records has no call open between them.
OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),  # the one that gRPC's core really applies to a ping
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 60_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)

# gRPC's bandwidth probe lets megabytes be in flight. On a device's slow link, pings would time out
# behind them. Without it, a stream has 64 KiB in flight.
NARROW = ("grpc.http2.bdp_probe", 0)

STATUS_ERRORS: dict[grpc.StatusCode, type[CloudError]] = {
    grpc.StatusCode.ABORTED: Interrupted,
    grpc.StatusCode.FAILED_PRECONDITION: UnknownKey,
    grpc.StatusCode.PERMISSION_DENIED: Refused,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.INVALID_ARGUMENT: Rejected,
}


# The seam: whatever reaches the cloud takes one of these, so a test can put its own in between.
Transport = Callable[[Credentials], grpc.Channel]


def mutual_tls(credentials: Credentials, *, narrow: bool = True) -> grpc.Channel:
    """Open a channel to the cloud. A narrow one suits a slow link, and a wide one downloads."""
    tls = grpc.ssl_channel_credentials(
        root_certificates=credentials.authority,
        private_key=credentials.key,
        certificate_chain=credentials.certificate,
    )
    name = cloud_name(credentials.cloud_serial)
    options = [*OPTIONS, ("grpc.ssl_target_name_override", name)]
    if narrow:
        options.append(NARROW)
    return grpc.secure_channel(f"dns:///{credentials.cloud}", tls, options)


wide_mutual_tls: Transport = functools.partial(mutual_tls, narrow=False)


class Link:
    """A connection to the cloud, with a stub for each service.

    Use it as `with Link(credentials) as cloud`. Leaving the block ends every call made in it.
    """

    def __init__(self, credentials: Credentials, transport: Transport = mutual_tls) -> None:
        self._address = credentials.cloud
        self._channel = transport(credentials)
        self.devices = DevicesStub(self._channel)
        self.inference = InferenceStub(self._channel)
        self.members = MembersStub(self._channel)
        self.reading = ReadingStub(self._channel)
        self.releases = ReleasesStub(self._channel)
        self.verification = VerificationStub(self._channel)
        self.training = TrainingStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
        if isinstance(error, grpc.RpcError):
            raise self.translate(error) from None

    def close(self) -> None:
        self._channel.close()

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Translate the errors of calls whose failure need not end the connection."""
        try:
            yield
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def translate(self, error: grpc.RpcError) -> CloudError:
        """Return the error of ours that stands for one of gRPC's."""
        code = error.code()
        details = error.details()
        if code in STATUS_ERRORS:
            return STATUS_ERRORS[code](f"the cloud answered: {details}")
        if re.search("CERTIFICATE_VERIFY_FAILED|BAD_SIGNATURE", details or ""):
            return Unreachable(
                f"the cloud at {self._address} is another fleet's, or its certificate has expired",
                "Check that this bundle and the cloud's come from one `init`, and the clock.",
            )
        if re.search("Hostname Verification|is not in peer certificate", details or ""):
            return Unreachable(
                f"the cloud at {self._address} has keys that the owner has replaced",
                "Start it with the bundle that `hushfleet rekey-cloud` wrote.",
            )
        cause = re.sub(r"^.*last error: \w+: \S+ ", "", details or "")  # less gRPC's preamble
        return Unreachable(
            f"no answer from the cloud at {self._address} ({cause})",
            "Check that `hushfleet cloud serve` runs there, with this fleet's bundle.",
        )


def fetch_release(cloud: Link, version: int) -> bytes:
    """Download a signed release, or with version 0 the newest. The caller must verify it."""
    return cloud.releases.Fetch(ReleaseQuery(version=version), timeout=BULK_TIMEOUT_S).release
