#pragma once

#include <deque>
#include <map>

#include "engine/coordinator/sequence.h"

namespace moiety {

// The sequences that wait for a place on a replica. The next is of the submission that has the fewest
// running, and of those the oldest. So one submission's many sequences do not hold up another's few.
class AdmissionQueue {
 public:
  // Returns the sequence whose turn it is, or null.
  Sequence* Next() const;
  // Returns the number of running sequences in this one's submission.
  int Running(const Sequence& sequence) const { return submissions_.at(sequence.submission).running; }
  int size() const { return size_; }

  void Add(Sequence& sequence);
  // Takes a waiting sequence out, to run it.
  void Start(const Sequence& sequence);
  // Puts a running sequence back, before the others of its submission.
  void Requeue(Sequence& sequence);
  // Forgets a sequence, which runs if it has a replica.
  void Remove(const Sequence& sequence);

 private:
  struct Submission {
    std::deque<Sequence*> waiting;
    int running = 0;
  };

  void Erase(Submission& submission, const Sequence& sequence);

  std::map<RequestId, Submission> submissions_;
  int size_ = 0;
};

}  // namespace moiety
