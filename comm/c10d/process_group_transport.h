#pragma once

#include "seqweave/communicator.h"

namespace seqweave::comm {

/// As `Communicator::from_process_group`, but it does not keep the groups alive, and throws if it
/// is used after them. Ending a group joins its threads, so an owner such as Python has to choose
/// the thread on which that happens, and the locks that it holds.
Communicator borrow_process_group(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                  const c10::intrusive_ptr<c10d::ProcessGroup>& host);

/// From now on, `group` carries the messages within Ulysses groups of its size. It holds this
/// rank's run of that many consecutive ranks of `sequence`, all of whose ranks must call this.
void lend_ulysses_group(const Communicator& sequence,
                        const c10::intrusive_ptr<c10d::ProcessGroup>& group);

}  // namespace seqweave::comm
