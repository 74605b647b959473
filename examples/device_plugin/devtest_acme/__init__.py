"""A vendor's plug-in. Acme's chip runs traced graphs, for which torch's lazy tensors stand in."""

from pathlib import Path

import devtest


class Acme(devtest.DeviceType):
    name = "acme"
    expectations = Path(__file__).with_name("expectations.toml")
    started = False

    def devices(self):
        return ["lazy:0"]

    def set_up(self):
        # The runtime starts here, so that merely collecting tests leaves the chip alone.
        import torch._lazy.ts_backend

        if not self.started:
            torch._lazy.ts_backend.init()
            self.started = True

    def is_initialized(self):
        return self.started

    def synchronize(self):
        import torch._lazy

        torch._lazy.wait_device_ops()
