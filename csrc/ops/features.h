// The bags of several features as one pattern, over a table that joins those of the features.
//
// Bags arrive feature after feature and are listed sample after sample, so that pooling them gives
// each sample's features side by side.
#pragma once

#include <vector>

#include "ops/terms.h"

namespace paddle_ops {

struct Feature {
  int32_t number;             // Among all the features of the input.
  int32_t first_row, height;  // Where its table lies in the joined one.
};

// Features reach a GPU as a kernel's argument, which takes no wait and no memory that outlives the
// call, and which a CUDA graph records.
struct CopyFeatures {
  static constexpr int64_t kMost = 256;
  Feature from[kMost];
  Feature* to;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = from[i];
  }
};

// The features that are listed. The input may hold others too.
struct Features {
  const Feature* data;
  int64_t count, samples;

  KERNEL_INLINE int64_t given_bag(int64_t sample, int64_t i) const {
    return data[i].number * samples + sample;
  }
};

inline Features checked_features(Call& call, const std::vector<int64_t>& layout, int64_t all,
                                 int64_t samples, int64_t height) {
  const int64_t count = layout.size() / 3;
  require(count > 0 && layout.size() % 3 == 0, "the layout needs three numbers for each feature");
  Feature* data = call.scratch<Feature>(count);
  for (int64_t first = 0, previous = -1; first < count; first += CopyFeatures::kMost) {
    CopyFeatures copy{{}, data + first};
    const int64_t size = lesser(count - first, CopyFeatures::kMost);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t* of = &layout[3 * (first + i)];
      require(previous < of[0] && of[0] < all, "the layout's features must rise and stay below ",
              all);
      require(0 <= of[1] && 0 <= of[2] && of[1] <= height && of[2] <= height - of[1], "feature ",
              of[0], " reads ", of[2], " rows from row ", of[1], " on, but the table has ", height);
      copy.from[i] = {int32_t(previous = of[0]), int32_t(of[1]), int32_t(of[2])};
    }
    call.for_items(size, copy);
  }
  return {data, count, samples};
}

// The offsets of the listed bags. Each sample can work out its own start, so this takes no scan.
struct PlaceBags {
  Segments segments;  // As given.
  Features features;
  int64_t* offsets;

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    const int64_t* given = segments.offsets;
    int64_t at = 0;
    for (int64_t i = 0; i < features.count; ++i)
      at += given[features.given_bag(begin, i)] - given[features.given_bag(0, i)];
    if (begin == 0) offsets[0] = 0;
    for (int64_t sample = begin; sample < lesser(end, features.samples); ++sample) {
      for (int64_t i = 0; i < features.count; ++i) {
        const int64_t bag = features.given_bag(sample, i);
        offsets[sample * features.count + i + 1] = at += given[bag + 1] - given[bag];
      }
    }
  }
};

template <class Index>
struct ListFeatures {
  const Index* ids;
  const int64_t* given;  // The offsets of the ids. Without them, the ids are [samples, all].
  int64_t all;
  Features features;
  Segments listed;
  int32_t *rows, *positions;
  bool* is_valid;  // For the CPU, which raises after the loop.

  KERNEL_INLINE void put(int64_t entry, const Feature& feature, int64_t position) const {
    const int64_t id = ids[position];
    const bool in_range = uint64_t(id) < uint64_t(feature.height);
    DEVICE_ASSERT(in_range && "paddle_ops: an id is out of range for its feature's table");
    if constexpr (!kOnGpu) {
      if (!in_range) __atomic_store_n(is_valid, false, __ATOMIC_RELAXED);
    }
    rows[entry] = feature.first_row + id;
    if (positions) positions[entry] = position;
  }

  KERNEL_INLINE void operator()(int64_t begin, int64_t end) const {
    const uint32_t count = features.count;
    if (!given) {
      for (int64_t e = begin; e < end; ++e) {
        const Feature feature = features.data[uint32_t(e) % count];
        put(e, feature, uint32_t(e) / count * all + feature.number);
      }
      return;
    }
    listed.for_parts(Alone{}, begin, end, [&](const Segment& bag, int64_t first, int64_t last) {
      if (bag.index == listed.count) {  // The room that other features' ids leave is slack.
        for (int64_t e = first; e < last; ++e) {
          rows[e] = 0;
          if (positions) positions[e] = 0;
        }
        return;
      }
      const uint32_t sample = uint32_t(bag.index) / count, i = uint32_t(bag.index) % count;
      const Feature feature = features.data[i];
      const int64_t shift = given[features.given_bag(sample, i)] - bag.begin;
      for (int64_t e = first; e < last; ++e) put(e, feature, e + shift);
    });
  }

  // The CPU takes the whole bags of the samples [begin, end). It stays with a feature for several
  // samples, since the bags of one sample lie far apart.
  template <class AnyTeam>
  KERNEL_INLINE void operator()(const AnyTeam&, int64_t begin, int64_t end) const {
    constexpr int64_t kSamplesAtOnce = 64;
    uint64_t signs = 0;  // The top bit stays clear while all ids are in range.
    for (; begin < end; begin += kSamplesAtOnce) {
      const int64_t samples = lesser(end - begin, kSamplesAtOnce);
      for (int64_t i = 0; i < features.count; ++i) {
        const Feature feature = features.data[i];
        const int64_t* from = given + features.given_bag(begin, i);
        const int64_t* to = listed.offsets + begin * features.count + i;
        for (int64_t s = 0; s < samples; ++s) {
          const int64_t first = from[s], length = from[s + 1] - first, at = to[s * features.count];
          const Index* __restrict source = ids + first;
          int32_t* __restrict target = rows + at;
          const auto copy = [&](int64_t j) {
            const uint64_t id = source[j];
            signs |= id | (uint64_t(feature.height) - 1 - id);
            target[j] = feature.first_row + id;
          };
          if (length == 1) {
            copy(0);
          } else {
            for (int64_t j = 0; j < length; ++j) copy(j);
          }
          for (int64_t j = 0; positions && j < length; ++j) positions[at + j] = first + j;
        }
      }
    }
    if (signs >> 63) __atomic_store_n(is_valid, false, __ATOMIC_RELAXED);
  }

  // Names the first id that is out of range.
  void raise() const {
    for (int64_t i = 0; i < features.count; ++i) {
      const auto [number, _, height] = features.data[i];
      const auto check = [&, number = number, height = height](int64_t id, auto... position) {
        if (0 <= id && id < height) return;
        fail<std::out_of_range>("input[", position..., "], an id of feature ", number, ", is ", id,
                                ", expected a value in [0, ", height, ")");
      };
      const int64_t bag = number * features.samples;
      if (given) {
        for (int64_t e = given[bag]; e < given[bag + features.samples]; ++e) check(ids[e], e);
      } else {
        for (int64_t s = 0; s < features.samples; ++s)
          check(ids[s * all + number], s, ", ", number);
      }
    }
  }
};

// The offsets, the rows of the joined table and, if wanted, each entry's position in `ids`.
// `layout` has the fields of each Feature. The input holds `all` features. Nothing here waits.
inline std::tuple<Tensor, Tensor, Tensor> feature_pattern(const Tensor& ids,
                                                          const OptionalTensor& offsets,
                                                          const std::vector<int64_t>& layout,
                                                          int64_t all, int64_t height,
                                                          bool wants_positions) {
  Call call(ids);
  require_index_size("the number of ids", ids.numel());
  require_index_size("the number of rows in the tables of one width", height);
  require_index_size("the number of features", all);
  Segments given;
  if (offsets) {
    given = call.segments("offsets", *offsets, count_of("input", ids));
    require(all > 0 && given.count % all == 0, "offsets has ", given.count + 1,
            " entries, expected one more than a multiple of the ", all, " features");
  } else {
    require(ids.dim() == 2 && ids.size(1) == all, "input must be [B, ", all, "] without offsets");
  }
  const Features features =
      checked_features(call, layout, all, offsets ? given.count / all : ids.size(0), height);
  const int64_t bags = features.samples * features.count, entries = offsets ? given.entries : bags;
  require_index_size("the number of bags", bags);
  const Result starts = call.result_array({bags + 1}, ScalarType::Long),
               rows = call.result_array({entries}, ScalarType::Int),
               positions = call.result_array({wants_positions ? entries : 0}, ScalarType::Int);
  if (offsets) {
    call.for_items(greater<int64_t>(features.samples, 1),
                   PlaceBags{given, features, starts.array<int64_t>()});
  } else {
    call.for_items(bags + 1, CountUp{starts.array<int64_t>()});
  }
  call.dispatch_index([&]<class Index>() {
    bool is_valid = true;
    const ListFeatures<Index> list{call.array<Index>("input", ids, {}),
                                   given.offsets,
                                   all,
                                   features,
                                   {starts.array<int64_t>(), bags, entries, true},
                                   rows.array<int32_t>(),
                                   positions.array<int32_t>(),
                                   &is_valid};
    if (kOnGpu || !offsets) {
      call.for_items(entries, list);
    } else if constexpr (!kOnGpu) {
      const int64_t per_sample = (bags + entries) / greater<int64_t>(features.samples, 1);
      call.for_rows<float>({features.samples, 4 * per_sample}, list);
      list(list.listed.offsets[bags], entries);  // The slack.
    }
    if (!is_valid) list.raise();
  });
  return {starts.tensor, rows.tensor, positions.tensor};
}

PADDLE_OPS_ENTRIES(features) {
  entries.add<&feature_pattern>(
      "feature_pattern",
      "(Tensor ids, Tensor? offsets, int[] layout, int features, int height, bool wants_positions) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops
