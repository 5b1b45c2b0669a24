// Which keys a query sees, apart from the boolean mask. They are always consecutive, and neither end of the
// span moves back from one query to the next, so a tile's first and last rows speak for all of it.
#pragma once

#include "kernels/attention/heads.h"

namespace heed::flash {

// What the rows of a tile see, given the spans of its first and its last.
struct Reach {
  Span some;  // outside it, tiles are skipped
  Span all;   // inside it, tiles go unmasked

  HEED_HOST_DEVICE Reach(Span first, Span last) : some{first.begin, last.end}, all{last.begin, first.end} {}
};

struct Pattern {
  int queries, keys;
  int left, right;  // of the window; queries + keys is no limit, and causal is a right of 0
  Strided key_lengths, documents;
  bool shifts;  // at either end the window moves inward, and keeps its size

  // A query's place among the keys.
  HEED_HOST_DEVICE int position(int query) const { return query + keys - queries; }

  HEED_HOST_DEVICE int key_count(int64_t b) const {
    if (!key_lengths) return keys;
    return static_cast<int>(
        std::clamp<int64_t>(key_lengths.load_integer(b * key_lengths.stride[3]), 0, keys));
  }

  HEED_HOST_DEVICE Span keys_of(int64_t b, int query) const {
    const int middle = shifts ? std::max(std::min(position(query), keys - 1 - right), left) : position(query);
    const Span window = {middle - left, middle + right + 1};
    return window & Span{0, key_count(b)} & document_of(b, query, keys);
  }

  // The inverse, for a key below key_count(b).
  HEED_HOST_DEVICE Span queries_of(int64_t b, int key) const {
    const int query = key - position(0);
    const bool is_first = shifts && key <= left + right, is_last = shifts && key >= keys - 1 - left - right;
    return Span{is_first ? 0 : query - right, is_last ? queries : query + left + 1} &
           document_of(b, key, queries);
  }

  HEED_HOST_DEVICE Reach reach_of(int64_t b, Span tile_queries) const {
    return {keys_of(b, tile_queries.begin), keys_of(b, tile_queries.end - 1)};
  }

 private:
  HEED_HOST_DEVICE Span document_of(int64_t b, int token, int length) const {
    if (!documents) return {0, length};
    return run_around(token, length,
                      [&](int i) { return documents.load_integer(documents.offset(0, 0, b, i)); });
  }
};

}  // namespace heed::flash
