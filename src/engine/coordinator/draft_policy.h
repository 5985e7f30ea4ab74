#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace moiety {

// The policy for the lengths of a step's drafts: those that give the most tokens for the step's time.
//
// Each further position reads further experts, so the time grows with the positions, by a curve that depends
// on the model, the machine and the context. The policy measures that curve as the engine runs. Its choice
// changes no bit of any result.
class DraftPolicy {
 public:
  // A sequence's proposed tokens.
  struct Offer {
    int replica = 0;
    std::vector<double> chances;  // For each token, that it and all before it are accepted.
  };

  // Returns how many tokens of each offer to check, in a step that has `positions` without them. `spare` is,
  // by replica, how many more it can take.
  std::vector<int> ChooseLengths(std::span<const Offer> offers, int positions, std::vector<int> spare) const;

  // Returns lengths that take as much of the offers as fits, whatever it costs.
  static std::vector<int> FullLengths(std::span<const Offer> offers, std::vector<int> spare);

  // Records a step's time. `positions` excludes the drafts.
  void Record(int positions, int draft_tokens, std::int64_t step_us);

  // Returns the expected time of a step with this many positions, in units of a step with one.
  double Cost(int positions) const;

 private:
  static constexpr int kOctaves = 12;

  // The estimate, for the positions between two powers of two, of the exponent by which the time grows.
  struct Growth {
    // Between what models of 32 and of 256 experts need. It is expected until drafts have been timed.
    static constexpr double kUsualExponent = 0.65;
    static constexpr double kUsualVariance = 0.04;

    double exponent = kUsualExponent;
    double variance = kUsualVariance;
  };

  struct TimedStep {
    int positions;
    int all_positions;
    double log_time;
  };

  std::array<Growth, kOctaves> growth_;
  std::optional<TimedStep> last_;
};

}  // namespace moiety
