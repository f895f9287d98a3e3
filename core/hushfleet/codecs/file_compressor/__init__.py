"""The file compressor behind `hushfleet compress`. It is built on `blocks`, and no device needs it.

`tables` and `images` are the ways in. Both write the format of `container`, and return a `report`.
For a table, `source` tells the numbers from the rest, which `exact` keeps unchanged. `curves` plots
rate against distortion.
"""
