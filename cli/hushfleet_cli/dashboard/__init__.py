"""`hushfleet dashboard`: an application that decrypts on the reader's own machine.

`feeds` alone calls the cloud, and keeps what it decrypts in a `history` and an `archive`, in
memory. `fleet_view` and `device_view` work out from those what a page shows, `server` sends that as
JSON, and the scripts in `static/` draw it.
"""
