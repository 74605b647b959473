"""The float8 dtypes that the GPU computes in, and their greatest values.

They must be real dtypes and numbers, so they cannot be deferred: on ROCm, importing one of them
asks the GPU for its architecture. That is why they are apart from the other flags.
"""

import torch

from devtest.torch_names.device_flags import isRocmArchAnyOf

if isRocmArchAnyOf("gfx94"):
    e4m3_type, e5m2_type = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
else:
    e4m3_type, e5m2_type = torch.float8_e4m3fn, torch.float8_e5m2

E4M3_MAX_POS = torch.finfo(e4m3_type).max
E5M2_MAX_POS = torch.finfo(e5m2_type).max
