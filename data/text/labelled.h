// Examples of which only some tokens are scored, such as the answers of a chat, packed whole into contexts.
#pragma once

#include <vector>

#include "data/text/corpus.h"

namespace heed {

// Tokenizes the records of a source, on all cores.
std::vector<LabelledText> read_labelled(std::span<const CorpusFile> files, const Vocabulary& vocabulary,
                                        const CorpusOptions& options);

// Its fields are those of Windows with documents. An example of n tokens takes n − 1 places.
class PackedExamples : public Dataset {
 public:
  // Leaves out, with a warning that starts with `name`, those that are too long or have nothing to score.
  // Unless `shares`, each has a context of its own. `examples` must outlive it.
  PackedExamples(const std::vector<LabelledText>& examples, int64_t context, bool shares,
                 const std::string& name);

  std::vector<Field> fields() const override { return Windows::fields_for(context_, true); }
  int64_t size() const override { return std::ssize(contexts_); }
  void read(int64_t index, const Example& out) const override { fill(contexts_.at(index), out); }
  void pad(const Example& out) const override { fill({}, out); }

 private:
  void fill(const std::vector<const LabelledText*>& examples, const Example& out) const;

  int64_t context_;
  std::vector<std::vector<const LabelledText*>> contexts_;
};

}  // namespace heed
