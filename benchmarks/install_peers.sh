#!/usr/bin/env bash
# Installs the peers of `glulam bench`, at the versions that the manual's figures come from.
#
#     benchmarks/install_peers.sh           # into the environment of `python`
#     benchmarks/install_peers.sh FOLDER    # into FOLDER, which then goes on PYTHONPATH
#
# It is for Linux on x86-64 with torch 2.11 for CUDA 13, as MSLK and DeepGEMM are built for those.
# Marlin, Humming, DeepGEMM and SGLang compile with nvcc when they first run, so set CUDA_HOME.
set -euo pipefail

if (($# > 1)) || [[ ${1-} == -* ]]; then
    echo "usage: $0 [FOLDER]" >&2
    exit 2
fi
folder=${1:+$(realpath -m "$1")}

peers=(
    liger-kernel==0.8.7
    sgl-deep-gemm==0.1.4
    sglang==1.0.1                                  # its experts, and its copy of Marlin
    tokenspeed-triton-kernels==1.0.0.post20260510  # a build of OpenAI's triton_kernels
    humming-kernels==0.1.21.post1
    mslk-cuda==1.1.0
)
# Their own lists of requirements would replace torch. This is what their kernels need besides it.
needs=(apache-tvm-ffi==0.1.11 msgspec==0.19.0 ninja packaging tabulate tqdm)
python -m pip install --no-deps --only-binary=:all: ${folder:+--upgrade --target "$folder"} \
    "${peers[@]}" "${needs[@]}"

site=${folder:-$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')}

# In Triton 3.6, tl.cdiv of two constants is no constant.
sed -i 's/\(: tl.constexpr = \)tl\(\.cdiv\)/\1triton\2/' "$site/triton_kernels/reduce.py"

if [[ -z $folder ]]; then
    echo "Marlin's first run compiles some 400 kernels; give glulam bench --patience 3600."
    exit
fi

# Nothing else uses this copy of Marlin, so it need only choose among the 15 kernels that we time:
# those of symmetric INT4 in groups of 128.
sed -i -e '/^  COMMON_GET_IF(host::kU4)$/,/^  return kernel;$/c BIGGROUP_GET_IF(host::kU4B8) return kernel;' \
    -e '/, -1, NUM_THREADS, /d' "$site/sglang/kernels/jit/csrc/gemm/marlin/gptq_marlin.cuh"
echo "export PYTHONPATH=$folder PATH=$folder/bin:\$PATH"
