# Read by every bash in the image, login or not. Ray's workers inherit the result.
if [ -n "${BASH_VERSION:-}" ] && [ -z "${ASCEND_RAY_ENVIRONMENT_SET:-}" ]; then
  export ASCEND_RAY_ENVIRONMENT_SET=1
  ascend=${ASCEND_ROOT:-/usr/local/Ascend}
  if [ -d "$ascend" ]; then
    export LD_LIBRARY_PATH=$ascend/driver/lib64:$ascend/driver/lib64/common:$ascend/driver/lib64/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  fi
  for script in "$ascend/ascend-toolkit/set_env.sh" "$ascend/cann/set_env.sh"; do
    if [ -f "$script" ]; then . "$script" && break; fi
  done
  # Told the ABI, NNAL's script does not import torch to find it.
  if [ -f "$ascend/nnal/atb/set_env.sh" ]; then . "$ascend/nnal/atb/set_env.sh" --cxx_abi=1; fi
  unset ascend script
fi
# A login shell has just reset the path.
case $PATH in /opt/ascend-ray/bin:*) ;; *) export PATH=/opt/ascend-ray/bin:$PATH ;; esac
