// What is held out, and how it is scored.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/random.h"
#include "data/images/image_dataset.h"

namespace heed {
namespace {

// Each item's split. A class's first example trains, and each later one goes to a held-out split that is
// behind its share. run.seed plays no part, so that runs with different seeds can be compared.
std::vector<Split> stratified_splits(const std::vector<Item>& all, const BySplit<double>& shares,
                                     int64_t rules) {
  std::vector<std::tuple<int32_t, uint64_t, size_t>> order(all.size());
  for (size_t i = 0; i < all.size(); ++i)
    order[i] = {all[i].labels.empty() ? -1 : all[i].labels[0],
                philox(0, 0, random_site("held out"), i).double_word(0), i};
  std::ranges::sort(order);
  std::vector<Split> places(all.size());
  BySplit<double> taken = {}, forgiven = {};
  for (size_t i = 0; i < order.size(); ++i) {
    const auto owed = [&](Split split, size_t seen) {
      return shares[split] * static_cast<double>(seen) - forgiven[split] - taken[split];
    };
    const bool opens_class = i == 0 || std::get<0>(order[i]) != std::get<0>(order[i - 1]);
    // A class does not make up for those before it that were too small to give their share.
    for (const Split split : kSplits) {
      if (opens_class && rules > 1) forgiven[split] += std::max(owed(split, i), 0.0);
    }
    const auto is_owed = [&](Split split) { return !opens_class && owed(split, i + 1) > 1e-6; };
    Split& place = places[std::get<2>(order[i])] =
        is_owed(Split::validation) ? Split::validation : Split::train;
    if (is_owed(Split::test) &&
        (place == Split::train || taken.test * shares.validation < taken.validation * shares.test))
      place = Split::test;
    ++taken[place];
  }
  return places;
}

// Validation comes after training, and the test last. False if a clip would not keep a whole stretch to train
// on.
bool cut_ends(BySplit<std::vector<Item>>& items, const std::vector<Item>& all, const BySplit<double>& shares,
              int64_t frames) {
  for (Item item : all) {
    const int64_t length = item.end = item.source->length();
    for (const Split split : {Split::test, Split::validation}) {
      if (shares[split] == 0) continue;
      Item& tail = items[split].emplace_back(item);
      item.end = tail.first =
          item.end - std::lround(std::ceil(shares[split] * static_cast<double>(length) - 1e-6));
    }
    if (item.end < frames) return false;
    items.train.push_back(item);
  }
  return true;
}

}  // namespace

void hold_out(BySplit<std::vector<Item>>& items, const BySplit<double>& shares, const ExampleFormat& format) {
  std::vector<Item> all = std::exchange(items.train, {});
  const int64_t rules = format.reading.rules;
  const std::vector<Split> places = stratified_splits(all, shares, rules);
  for (const Split split : {Split::validation, Split::test}) {
    if (shares[split] == 0 || std::ranges::count(places, split) > 0) continue;
    require(rules > 1 && cut_ends(items, all, shares, format.frames()), "data.path has ", all.size(),
            " examples, too few to hold out ", key_of(split), ' ', shares[split],
            rules > 1 && format.frames() > 1 ? message(", and a clip that gave its end would keep under ",
                                                       format.frames(), " frames to train on")
                                             : "",
            "; add some, or set it to null");
    return note("data.path has too few clips to hold out whole ones, so the end of each is held out");
  }
  for (size_t i = 0; i < all.size(); ++i) items[places[i]].push_back(std::move(all[i]));
}

std::vector<Item> stretches_of(const std::vector<Item>& items, const ExampleFormat& format) {
  if (format.size.size() < 3 || format.reading.rules == 1) return items;
  const int64_t frames = format.frames();
  std::vector<Item> stretches;
  for (const Item& item : items) {
    const int64_t end = std::min(item.end, item.source->length());
    for (int64_t first = item.first; first < end; first += frames)
      stretches.emplace_back(item).first =
          format.classes.empty() ? first : std::max(item.first, std::min(first, end - frames));
  }
  return stretches;
}

}  // namespace heed
