"""From rows to windows, the device's own answers, and latents."""
