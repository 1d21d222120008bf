"""The PyTorch backend "ibcomm".

`import torch` registers it. Import this only where `TORCH_DEVICE_BACKEND_AUTOLOAD=0` prevents that.
"""

import _ibcomm_autoload

_ibcomm_autoload.register()
