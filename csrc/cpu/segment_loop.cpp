// Cuts segments into tasks and blocks, and feeds each block to the tile kernels.
#include "cpu/segment_loop.h"

#include <algorithm>
#include <numeric>

#include "cpu/tile_choice.h"

namespace paddle_ops {
namespace {

constexpr int64_t kBlockBytes = 8 << 10;     // Reduced rows waiting for an epilogue stay in L1.
constexpr int64_t kSegmentCost = 4;          // Starting and storing a segment, in entries.
constexpr int64_t kEntryCost = 8;            // Fetching an entry's index and weight, in elements.
constexpr int64_t kFewestShares = 8;         // The segments that a thread's work must be cut into.
constexpr int64_t kChunksInPlace = 8;        // The size of a block that needs no workspace.
constexpr int64_t kEntriesPerChoice = 4096;  // Choosing a prefetch costs as much as 100 entries.

template <class T>
Matrix from(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix ? Matrix{matrix.row<T>(row) + column, 0, 0, matrix.stride, matrix.streams}
                : Matrix{};
}

template <class T>
class Loop {
  using A = Acc<T>;

  // Whatever form the entries come in, the tiles get them as plain arrays.
  struct alignas(64) Workspace {
    A weights[kChunk + kLookahead], dots[kChunk], scratch[kChunk * 16 / sizeof(A)];
    int32_t rows[kChunk + kLookahead], positions[kChunk + kLookahead];
    std::optional<Prefetch> prefetch;  // Chosen after a block, while its indices are in L1.
    int64_t entries_since_choice = 0;
  };

 public:
  Loop(Call& call, const Gather& gather, Reduction reduction, const Sink& sink, const Dots& dots,
       int64_t first_column)
      : call_(call),
        gather_(gather),
        segments_(gather.segments),
        reduction_(reduction),
        sink_(sink),
        dots_(dots),
        first_column_(first_column),
        width_(gather.source.width),
        panels_(suits_panels<T>(gather, reduction, dots.out)),
        is_short_column_(is_column_of_short_segments(gather)),
        shapes_(choose_tiles<T>(gather, reduction, dots.out, panels_)) {
    sink_.direct.streams &= gather.head_width() * sizeof(T) % 64 == 0 && !panels_;
  }

  void run() {
    const int64_t used = segments_.offsets[segments_.count];
    const int64_t cost = used + kSegmentCost * segments_.count;
    const double elements = double(cost) * (width_ + kEntryCost);
    const int64_t chunk_slots = panels_ ? 0 : segments_.slots();
    // A long segment's chunks give the same bits wherever they run, so they are spread over the
    // threads only if one thread would otherwise hold up the rest.
    const Schedule chunks(chunk_slots, elements);
    const Schedule firsts(segments_.count, elements, panels_ ? kPanelSegments : 1);
    const bool spreads =
        chunks.workers > 1 && segments_.longest * kFewestShares * chunks.workers > cost;

    const bool reduces = reduction_ != Reduction::kNone;
    const bool buffered = reduces && !sink_.direct;
    const int64_t block_rows = panels_    ? kPanelSegments
                               : buffered ? 1 + kBlockBytes / (sizeof(A) * (width_ + 1))
                                          : kChunk;
    const int64_t buffer_rows = buffered ? block_rows : chunk_slots ? 1 : 0;

    const int64_t slots = spreads ? chunk_slots : chunk_slots ? firsts.workers : 0;
    const Block partial = allocate(slots), buffer = allocate(firsts.workers * buffer_rows);

    if (spreads) {
      chunks.run([&](int64_t task, int64_t) {
        Workspace workspace;
        segments_.for_later_chunks(Alone{}, chunks.start(task, slots),
                                   chunks.start(task + 1, slots), [&](const Segment& chunk) {
                                     reduce_chunk(workspace, chunk,
                                                  rows_of(partial, chunk.begin / kChunk));
                                   });
      });
      raise_if_invalid();
    }

    const auto first_of = [&](int64_t task) {
      const int64_t share = firsts.start(task, cost);
      return first_where(0, segments_.count, [&](int64_t s) {
        return segments_.offsets[s] + kSegmentCost * s >= share;
      });
    };
    firsts.run([&](int64_t task, int64_t worker) {
      Workspace workspace;
      for (int64_t first = first_of(task), stop = first_of(task + 1), last; first < stop;
           first = last) {
        last = end_of_block(first, lesser(stop, first + block_rows));
        const Segment segment = segments_[first];
        const bool is_long = !panels_ && segment.length() > kChunk;
        Block block = buffered || is_long ? rows_of(buffer, worker * buffer_rows)
                                          : Block{.values = from<T>(sink_.direct, first, 0),
                                                  .is_direct = bool(sink_.direct)};
        block.first = first, block.last = last;

        if (is_long) {
          reduce_chunk(workspace, segment.first_chunk(), block);
          for (Segment rest = segment; (rest.begin += kChunk) < rest.end;) {
            const Block later = rows_of(partial, spreads ? rest.begin / kChunk : worker);
            if (!spreads) reduce_chunk(workspace, rest.first_chunk(), later);
            combine(block, later);
          }
        } else {
          reduce(workspace, segments_.offsets + first, block);
        }
        if (reduces && !block.is_direct && !found_invalid_)
          sink_.finish(block, first_column_, width_);
      }
    });
    raise_if_invalid();

    if (dots_.out && !dots_.accumulate) {
      check_order(used, segments_.entries - used);
      raise_if_invalid();
      for (int64_t e = used; e < segments_.entries; ++e) {
        std::fill_n(static_cast<T*>(dots_.out) + gather_.order[e] * gather_.heads, gather_.heads,
                    T(0));
      }
    }
  }

 private:
  void raise_if_invalid() const {
    if (!found_invalid_) return;
    if (gather_.rows) Call::validate("indices", gather_.rows, segments_.entries);
    Call::validate("order", gather_.order, segments_.entries);
  }

  void check_order(int64_t begin, int64_t count) const {
    const Indices& order = gather_.order;
    if (order && count > 0 && !order.in_range(largest_unsigned(order.data + begin, count)))
      found_invalid_ = true;
  }

  Block allocate(int64_t rows) {
    Block block{};
    const int64_t lanes = width_ == 1 ? 1 : width_ < 16 ? 4 : 16;
    const int64_t stride = ceil_div(width_, lanes) * lanes;
    if (rows == 0 || reduction_ == Reduction::kNone) return block;
    block.values = {call_.scratch<A>(rows, stride), rows, width_, stride};
    if (reduction_ == Reduction::kMax) {
      block.entries = {call_.scratch<int32_t>(rows, stride), rows, width_, stride};
    }
    return block;
  }

  static Block rows_of(const Block& block, int64_t row) {
    return {0, 0, from<A>(block.values, row, 0), from<int32_t>(block.entries, row, 0)};
  }

  // A block holds short segments, or one long one. Near the end of the lists it fits a workspace,
  // as it does if a second tile should find its rows in the cache.
  int64_t end_of_block(int64_t first, int64_t stop) const {
    if (panels_) return stop;
    const int64_t* offsets = segments_.offsets;
    const int64_t begin = offsets[first];
    int64_t limit = begin + kChunk;
    if (reads_in_place<T>(gather_, reduction_) && !dots_.out && !is_short_column_ &&
        shapes_.size() == 1) {
      limit =
          greater(limit, lesser(begin + kChunksInPlace * kChunk, segments_.entries - kLookahead));
    }
    int64_t last = first + 1;
    if (offsets[last] - begin > kChunk) return last;
    const auto fits = [&](int64_t count) {
      return last + count <= stop && offsets[last + count] <= lesser(limit, offsets[last] + kChunk);
    };
    while (fits(1)) last += fits(16) ? 16 : 1;
    return last;
  }

  void reduce_chunk(Workspace& workspace, const Segment& chunk, Block block) const {
    const int64_t bounds[] = {chunk.begin, chunk.end};
    block.first = chunk.index, block.last = chunk.index + 1;
    reduce(workspace, bounds, block);
  }

  // Runs the kernels over one head's columns.
  bool run_tiles(Tile<T>& tile, const Block& block, int64_t first_row, int64_t column) const {
    for (const TileShape<T>& shape : shapes_) {
      const int64_t owner = gather_.winners_by_segment ? block.first : first_row;
      tile.source = from<T>(gather_.source, first_row, column);
      tile.results =
          (block.is_direct ? from<T>(block.values, 0, column) : from<A>(block.values, 0, column));
      tile.best = from<int32_t>(block.entries, 0, column);
      tile.held = from<T>(dots_.held, block.first, column);
      tile.winners = from<int32_t>(gather_.winners, owner, column);
      tile.last_column = shape.last_column, tile.overlap = shape.overlap;
      if (!shape.run(tile)) {
        found_invalid_ = true;
        return false;
      }
      tile.adds_dots = true;
      column += shape.columns;
    }
    return true;
  }

  [[gnu::noinline]] void reduce(Workspace& workspace, const int64_t* bounds,
                                const Block& block) const {
    Tile<T> tile;
    tile.bounds = bounds, tile.segments = block.last - block.first;
    tile.row_limit = lesser(gather_.source.rows, kMaxIndex + 1);
    tile.position_limit = segments_.entries;
    panels_ ? reduce_panels(tile, block) : reduce_entries(workspace, tile, block);
  }

  void reduce_panels(Tile<T>& tile, const Block& block) const {
    const int64_t begin = tile.bounds[0], first_place = gather_.order ? 0 : begin;
    tile.rows = gather_.rows.data + begin;
    tile.scattered = bool(gather_.order);
    tile.positions = tile.scattered ? gather_.order.data + begin : nullptr;
    tile.weights = gather_.weights ? static_cast<const A*>(gather_.weights) + first_place : nullptr;
    tile.dots = dots_.out ? static_cast<A*>(dots_.out) + first_place : nullptr;
    tile.adds_dots = dots_.accumulate;
    run_tiles(tile, block, 0, 0);
  }

  void reduce_entries(Workspace& workspace, Tile<T>& tile, const Block& block) const {
    const int64_t begin = tile.bounds[0], count = tile.bounds[tile.segments] - begin;
    const int64_t first_row = gather_.rows ? 0 : begin;
    const bool is_plain = std::is_same_v<T, A> && gather_.heads == 1;
    const bool dots_in_place = is_plain && dots_.out && !gather_.order && !dots_.accumulate;
    tile.rows = as_array(gather_.rows, workspace.rows, begin, count, 0);
    if (!workspace.prefetch)
      workspace.prefetch = choose_prefetch<T>(gather_.source, tile.rows, count);
    tile.prefetch = *workspace.prefetch;
    tile.scattered = is_plain && reduction_ != Reduction::kNone && gather_.weights &&
                     gather_.order && !gather_.negated && shapes_.size() == 1;
    if (!tile.scattered) check_order(begin, count);
    if (found_invalid_) return;
    tile.positions = gather_.winners || tile.scattered
                         ? as_array(gather_.order, workspace.positions, begin, count, begin)
                         : nullptr;
    tile.dots = dots_in_place ? static_cast<A*>(dots_.out) + begin : workspace.dots;
    tile.rounds = block.is_direct;
    tile.scratch = workspace.scratch;
    tile.has_short_segments = is_short_column_;
    tile.winners_by_segment = gather_.winners_by_segment;

    for (int64_t head = 0; head < gather_.heads; ++head) {
      tile.weights = tile.scattered || reduction_ == Reduction::kNone
                         ? static_cast<const A*>(gather_.weights)
                         : weights(workspace.weights, begin, count, head);
      tile.adds_dots = false;
      if (shapes_.empty()) std::fill_n(tile.dots, count, A(0));
      if (!run_tiles(tile, block, first_row, head * gather_.head_width())) return;
      if (dots_.out && !dots_in_place) store_dots(workspace.dots, begin, count, head);
    }
    if ((workspace.entries_since_choice += count) >= kEntriesPerChoice) {
      workspace.prefetch = choose_prefetch<T>(gather_.source, tile.rows, count);
      workspace.entries_since_choice = 0;
    }
  }

  // list[begin...], readable kLookahead entries past `count`. The identity counts from `start`.
  const int32_t* as_array(const Indices& list, int32_t* buffer, int64_t begin, int64_t count,
                          int32_t start) const {
    if (!list) {
      std::iota(buffer, buffer + count, start);
    } else if (has_lookahead(begin + count)) {
      return list.data + begin;
    } else {
      std::copy_n(list.data + begin, count, buffer);
    }
    std::fill_n(buffer + count, kLookahead, 0);
    return buffer;
  }

  bool has_lookahead(int64_t end) const { return end + kLookahead <= segments_.entries; }

  const A* weights(A* __restrict buffer, int64_t begin, int64_t count, int64_t head) const {
    const T* all = static_cast<const T*>(gather_.weights);
    const int64_t heads = gather_.heads;
    if (!all) {
      std::fill_n(buffer, count, A(1));
    } else if (const int32_t* order = gather_.order.data) {
      for (int64_t e = 0; e < count; ++e)
        store(buffer + e, load<1>(all + order[begin + e] * heads + head));
    } else if (heads > 1) {
      for (int64_t e = 0; e < count; ++e)
        store(buffer + e, load<1>(all + (begin + e) * heads + head));
    } else {
      if constexpr (std::is_same_v<T, A>) {
        if (!gather_.negated && has_lookahead(begin + count)) return all + begin;
      }
      Team<T>{}.columns(
          count, [&]<int N>(Lanes<N>, int64_t e) { store(buffer + e, load<N>(all + begin + e)); });
    }
    if (gather_.negated) std::transform(buffer, buffer + count, buffer, std::negate<>());
    std::fill_n(buffer + count, kLookahead, A(0));
    return buffer;
  }

  void store_dots(const A* dots, int64_t begin, int64_t count, int64_t head) const {
    T* out = static_cast<T*>(dots_.out) + head;
    const int64_t heads = gather_.heads;
    const Indices order = gather_.order;
    const auto put = [accumulate = dots_.accumulate]<int N>(T* to, const Vec<A, N>& dot) {
      store(to, accumulate ? dot + load<N>(to) : dot);
    };
    if (order || heads > 1) {
      for (int64_t e = 0; e < count; ++e) put(out + order[begin + e] * heads, load<1>(dots + e));
    } else {
      Team<T>{}.columns(
          count, [&]<int N>(Lanes<N>, int64_t e) { put(out + begin + e, load<N>(dots + e)); });
    }
  }

  // Folds a later chunk's result into the first's.
  void combine(const Block& total, const Block& later) const {
    if (reduction_ == Reduction::kNone) return;
    A *values = total.values.row<A>(0), *more = later.values.row<A>(0);
    Team<T>{}.columns(width_, [&]<int N>(Lanes<N>, int64_t c) {
      if (reduction_ == Reduction::kSum)
        return store(values + c, load<N>(values + c) + load<N>(more + c));
      int32_t *entries = total.entries.row<int32_t>(0), *others = later.entries.row<int32_t>(0);
      Best<A, N> best{load<N>(values + c), load_as<IntLike<A>, N>(entries + c)};
      best.challenge({load<N>(more + c), load_as<IntLike<A>, N>(others + c)});
      store(values + c, best.value);
      store(entries + c, best.entry);
    });
  }

  Call& call_;
  const Gather& gather_;
  const Segments& segments_;
  const Reduction reduction_;
  Sink sink_;
  const Dots& dots_;
  const int64_t first_column_, width_;
  const bool panels_, is_short_column_;
  const std::vector<TileShape<T>> shapes_;
  mutable std::atomic<bool> found_invalid_ = false;
};

}  // namespace

template <class T>
void run_segment_loop(Call& call, const Gather& gather, Reduction reduction, const Sink& sink,
                      const Dots& dots) {
  const Matrix& source = gather.source;
  if (source.width == 0) reduction = Reduction::kNone;
  if (reduction == Reduction::kNone && !dots.out) return;
  // Dot products add up over the slabs in their output, which half precision would round.
  const bool may_split = sink.takes_slabs && (!dots.out || std::is_same_v<T, Acc<T>>);
  const int64_t slab =
      may_split ? slab_width<T>(gather, suits_panels<T>(gather, reduction, dots.out)) : 0;
  if (slab == 0) return Loop<T>(call, gather, reduction, sink, dots, 0).run();

  Gather packed = gather;
  packed.source = {call.scratch<T>(source.rows, slab), source.rows, slab, slab};
  for (int64_t column = 0; column < source.width; column += slab) {
    packed.source.width = lesser(slab, source.width - column);
    parallel_ranges(source.rows, slab, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        std::copy_n(source.row<T>(row) + column, packed.source.width, packed.source.row<T>(row));
      }
    });
    Sink part = sink;
    part.direct = from<T>(sink.direct, 0, column);
    const Dots part_dots{from<T>(dots.held, 0, column), dots.out, dots.accumulate || column > 0};
    Loop<T>(call, packed, reduction, part, part_dots, column).run();
  }
}

template void run_segment_loop<float>(Call&, const Gather&, Reduction, const Sink&, const Dots&);
template void run_segment_loop<double>(Call&, const Gather&, Reduction, const Sink&, const Dots&);
template void run_segment_loop<Half>(Call&, const Gather&, Reduction, const Sink&, const Dots&);
template void run_segment_loop<BFloat16>(Call&, const Gather&, Reduction, const Sink&, const Dots&);

}  // namespace paddle_ops
