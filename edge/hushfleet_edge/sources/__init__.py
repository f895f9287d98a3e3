"""Where readings come from. Each source reads by the rules of `hushfleet.data`.

A new source subclasses `base.Source`, or feeds a `live.LiveSource` if it receives text. It then
gets a key in `settings.SourceSettings`, and a line in each function of `factory`.
"""
