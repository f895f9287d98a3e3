"""A serial port for tests."""

import os
import tty


class Port:
    """A pseudo-terminal behind a link, as udev makes for a USB adapter."""

    def __init__(self, link):
        self.link = link
        self.sensor, self._agent = os.openpty()
        tty.setraw(self._agent)
        link.unlink(missing_ok=True)
        link.symlink_to(os.ttyname(self._agent))

    def wait_for(self, pi, times=1):
        pi.until(lambda: pi.log.count("listening to") == times)

    def send(self, text):
        os.write(self.sensor, text.replace("\n", "\r\n").encode())

    def unplug(self):
        self.link.unlink()
        os.close(self.sensor)
        os.close(self._agent)
