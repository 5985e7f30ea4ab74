"""Hides the machine's own packages that transformers would import, since they may not fit its version."""

import sys

sys.modules.update(
    dict.fromkeys(["accelerate", "kernels", "peft", "scipy", "sklearn", "timm", "torchaudio", "torchvision"])
)
