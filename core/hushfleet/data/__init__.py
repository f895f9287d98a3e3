"""From files and streams to scaled windows.

- `notation`, `timestamps`, `names` and `layout` are the rules for text, which need no Polars.
- `tables` reads files by those rules, through `containers`, `delimited` and `columns`.
- `stream` reads lines as they arrive, by the same rules.
- `schema` and `recordings` turn tables into scaled, labelled windows.
"""
