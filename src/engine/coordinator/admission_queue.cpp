#include "engine/coordinator/admission_queue.h"

#include <algorithm>

namespace moiety {

// Only as many submissions as there are places can have a running sequence, so the search ends early.
Sequence* AdmissionQueue::Next() const {
  const Submission* best = nullptr;
  for (const auto& [id, submission] : submissions_) {
    if (submission.waiting.empty()) continue;
    if (best == nullptr || submission.running < best->running) best = &submission;
    if (best->running == 0) break;
  }
  return best == nullptr ? nullptr : best->waiting.front();
}

void AdmissionQueue::Add(Sequence& sequence) {
  submissions_[sequence.submission].waiting.push_back(&sequence);
  ++size_;
}

void AdmissionQueue::Start(const Sequence& sequence) {
  Submission& submission = submissions_.at(sequence.submission);
  Erase(submission, sequence);
  ++submission.running;
}

void AdmissionQueue::Requeue(Sequence& sequence) {
  Submission& submission = submissions_.at(sequence.submission);
  submission.waiting.push_front(&sequence);
  ++size_;
  --submission.running;
}

void AdmissionQueue::Remove(const Sequence& sequence) {
  Submission& submission = submissions_.at(sequence.submission);
  if (sequence.replica) {
    --submission.running;
  } else {
    Erase(submission, sequence);
  }
  if (submission.running == 0 && submission.waiting.empty()) submissions_.erase(sequence.submission);
}

// Searches from the front, where a caller that cancels all of its requests finds each at once.
void AdmissionQueue::Erase(Submission& submission, const Sequence& sequence) {
  submission.waiting.erase(std::ranges::find(submission.waiting, &sequence));
  --size_;
}

}  // namespace moiety
