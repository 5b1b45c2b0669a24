#pragma once

#include <span>

#include "data/text/tokens.h"
#include "data/text/vocabulary.h"

namespace heed {

// The tokens of text and JSON Lines files in UTF-8, by the vocabulary's BPE: made on all cores the first
// time, and from then on taken from the cache. Without a `field`, every file is text.
Tokens tokenize(std::span<const MappedFile> files, const Vocabulary& vocabulary,
                const std::optional<std::string>& field);

}  // namespace heed
