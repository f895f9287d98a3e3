"""From files to scaled windows."""
