import os
import shutil

from appliance.host.doctor.gpu_checks import python_header

CAN_COMPILE = bool(shutil.which(os.environ.get("CC") or "cc")) and python_header().exists()
