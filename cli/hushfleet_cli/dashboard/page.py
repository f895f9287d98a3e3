from hushfleet.reader.frames import Reader


def render(reader: Reader, device: str | None, span: str | None) -> str:
    raise NotImplementedError
