#!/usr/bin/env bash
# A machine with seven GTX 1080 Tis, on which CUDA vanishes under `accelerate launch`.
#
# doctor names this interpreter and its torch build, says how the variable should be spelled, and tells whether the
# `accelerate` and `torchrun` on the PATH belong to another environment. Its exit status is 1 while something is wrong.
CUDA_VISIBLE_DEVICES='[1,2,3,4]' lowvram doctor
