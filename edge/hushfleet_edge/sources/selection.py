"""Which of a source's columns a device needs."""

from msgspec.structs import replace

from hushfleet.data.options import DEFAULTS
from hushfleet.release import Release
from hushfleet_edge.settings import DeviceSettings
from hushfleet_edge.sources.base import ColumnSelection


def needed_columns(settings: DeviceSettings, release: Release | None) -> ColumnSelection:
    """Return the columns that the release, the archive and the recorder need between them."""
    assert settings.source
    record = settings.record
    channels = list[str]()
    as_trained = DEFAULTS
    if release:
        schema = release.job_config.data
        as_trained = schema.read
        channels += schema.channels
        if settings.archive:
            channels += settings.archive.bounds(schema.channels)
    if record:
        channels += record.channels
    options = settings.source.read or as_trained
    return ColumnSelection(
        channels=tuple(dict.fromkeys(channels)),
        options=replace(options, missing=tuple({*options.missing, *as_trained.missing})),
        label=record.label if record else None,
    )
