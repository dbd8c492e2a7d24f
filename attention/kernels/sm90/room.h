// The order of a persistent kernel's two launches and a transfer that runs beside them.
#pragma once

#include "attention/kernels/sm90/hopper.h"

namespace seqweave::kernels::sm90 {

/// Orders the late stream after the main one, and gives the transfer a head start.
cudaError_t make_room(const Streams& streams);

/// Makes later work on `waiting` wait for what `other` holds now.
cudaError_t wait_for_stream(cudaStream_t waiting, cudaStream_t other);

}  // namespace seqweave::kernels::sm90
