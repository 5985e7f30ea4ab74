#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/stored_matrix.h"
#include "moiety/moe.h"

namespace moiety::moe {

// The weight matrices among a caller's tensors: their sizes, and which of a checkpoint's formats each has.
// A `stacked` matrix has a first axis for the experts. Every error is an InvalidArgumentError.
class GivenMatrices {
 public:
  // A matrix's tensors, as one format reads them.
  struct Reading {
    std::optional<WeightFormat> format;  // Unset for floats.
    StoredMatrix matrix;
    std::set<std::string> tensors;
  };

  GivenMatrices(std::vector<StoredTensor> tensors, const TensorFormat& format);

  bool Has(const std::string& name) const { return FindCodes(name) != nullptr; }
  int Experts(const std::string& name) const;
  int Rows(const std::string& name, bool stacked) const;
  // Returns nothing if the matrix is stored as integers, which may each hold several codes.
  std::optional<int> Cols(const std::string& name, bool stacked) const;

  // Finds the matrix's format, and adds it to scheme(). Throws unless the tensors have exactly one meaning.
  Reading Identify(const WeightSlice& site);
  // The stated formats, after a rule for each quantised matrix that has been identified.
  const QuantScheme& scheme() const { return scheme_; }

 private:
  const StoredTensor* Find(const std::string& name) const;
  // FindCodes and Codes give the tensor with a matrix's floats or codes, under the name of any format.
  const StoredTensor* FindCodes(const std::string& name) const;
  const StoredTensor& Codes(const std::string& name) const;
  // Returns the codes, and throws unless they have exactly the axes that sizes can be read from.
  const StoredTensor& CodesWithAxes(const std::string& name, bool stacked) const;
  // Returns the formats that a matrix may have, the likeliest first.
  std::vector<std::optional<WeightFormat>> Candidates(const WeightSlice& site) const;
  Reading ReadAs(const WeightSlice& site, const std::optional<WeightFormat>& format) const;
  // Returns the end of the error for a quantised tensor's shape, whose cause may be another argument.
  std::string Advice(const WeightSlice& site, const std::string& objection) const;

  std::vector<StoredTensor> tensors_;
  TensorFormat format_;
  QuantScheme stated_;
  QuantScheme scheme_;
};

}  // namespace moiety::moe
