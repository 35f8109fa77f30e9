// Attention over the paged KV cache, and its division among threads. Only an image sees ahead.
//
// Every key and value is read from the cache, including this step's, so a row sees the same rounded
// numbers however its context was computed. Sums are cut at absolute positions, never at the edges
// of blocks, chunks or tasks.
#pragma once

#include "kernels/key_scorer.h"
#include "kernels/value_summer.h"

namespace samebit::SAMEBIT_ISA {

// With fewer query groups per thread than this, long contexts are split into spans across threads.
constexpr int kGroupsPerThread = 4;
constexpr int kMinSpanSegments = 2;
// Splitting into spans stores all groups' scores at once, instead of one group's per thread.
constexpr size_t kMaxSharedScores = size_t{1} << 24;

template <class Format>
class Attention {
 public:
  Attention(ThreadPool& pool, const AttentionArgs& args) : pool_(pool), args_(args) {
    for (int c = 0; c < args.chunk_count; ++c) {
      const ChunkView& chunk = args.chunks[c];
      const int queries = chunk.rows * members();
      parts_ += ceil_div(queries, kGroupQueries);
      most_queries_ = max(most_queries_, min(queries, kGroupQueries));
      const int ahead = args.row_ends ? chunk.rows - 1 : 0;
      const int64_t windowed = int64_t{args.window} + kGroupQueries + kSegment + ahead;
      const int length = chunk.start + chunk.rows;
      longest_ = max(longest_, windowed < length ? static_cast<int>(windowed) : length);
    }
    groups_ = parts_ * args.cache.heads;
    score_floats_ = size_t(most_queries_) * round_up(longest_, kSegment);
    sums_floats_ = size_t(most_queries_) * sums_width(args.cache);
  }

  void run() {
    const int segments = ceil_div(longest_, kSegment);
    const int spans =
        min(segments / kMinSpanSegments, ceil_div(kGroupsPerThread * pool_.size(), groups_));
    const bool too_big = groups_ > pool_.size() && groups_ * score_floats_ > kMaxSharedScores;
    if (spans <= 1 || groups_ % pool_.size() == 0 || too_big) return run_whole();
    run_in_spans(segments, spans);
  }

 private:
  struct Scratch {
    KeyScorer<Format> scorer;
    ValueSummer<Format> summer;
  };
  struct Part {
    int chunk, first_query;
  };

  int members() const { return args_.queries.width / args_.keys.width; }

  // Lists the parts in shared scratch memory, and returns space for `floats` more floats in it.
  float* allocate_shared(size_t floats) {
    auto* shared = reinterpret_cast<float*>(
        pool_.shared_scratch(floats * sizeof(float) + parts_ * sizeof(Part)));
    Part* part = part_list_ = reinterpret_cast<Part*>(shared + floats);
    for (int c = 0; c < args_.chunk_count; ++c) {
      for (int q = 0; q < args_.chunks[c].rows * members(); q += kGroupQueries) *part++ = {c, q};
    }
    return shared;
  }

  QueryGroup group_at(int index) const {
    const Part& part = part_list_[index % parts_];
    return {args_, args_.chunks[part.chunk], index / parts_, part.first_query};
  }

  void run_whole() {
    allocate_shared(0);
    const size_t bytes = sizeof(Scratch) + (sums_floats_ + score_floats_) * sizeof(float);
    pool_.run(groups_, bytes, [&](int index, std::byte* buffer) {
      Scratch& scratch = *reinterpret_cast<Scratch*>(buffer);
      float *sums = reinterpret_cast<float*>(buffer + sizeof(Scratch)), peaks[kGroupQueries];
      const QueryGroup group = group_at(index);
      const Scores scores{sums + sums_floats_, group.count};
      scratch.scorer.score(group, 0, group.end, scores, peaks);
      scratch.summer.prefetch_first(group, 0);
      std::memset(sums, 0, sums_floats_ * sizeof(float));
      for (int from = 0; from < group.end; from += kSegment)
        scratch.summer.add(group, from, group.end, scores, peaks, sums);
      write_attended(group, peaks, sums);
    });
  }

  // Stores each segment's sums separately, and then adds them in the same order as run_whole.
  void run_in_spans(int segments, int spans) {
    const size_t peak_floats = round_up(kGroupQueries, kSumLanes);
    const size_t all_sums = segments * sums_floats_;
    const size_t group_floats = score_floats_ + all_sums + spans * peak_floats;
    float* const shared = allocate_shared(groups_ * group_floats);
    const auto join_peaks = [&](const QueryGroup& group, const float* span_peaks, float* peaks) {
      for (int q = 0; q < group.count; ++q) {
        peaks[q] = span_peaks[q];
        for (int s = 1; s < spans; ++s) {
          if (const float peak = span_peaks[s * peak_floats + q]; peak > peaks[q]) peaks[q] = peak;
        }
      }
    };
    const auto each_span = [&](const auto& body) {
      pool_.run(groups_ * spans, sizeof(Scratch), [&](int index, std::byte* buffer) {
        const QueryGroup group = group_at(index / spans);
        const int own = ceil_div(group.end, kSegment), span = index % spans;
        const int from = part_start(own, spans, span) * kSegment;
        const int to = min(group.end, part_start(own, spans, span + 1) * kSegment);
        float* floats = shared + index / spans * group_floats;
        body(*reinterpret_cast<Scratch*>(buffer), group, span, from, to,
             Scores{floats, group.count}, floats + score_floats_,
             floats + score_floats_ + all_sums);
      });
    };
    each_span([&](Scratch& scratch, const QueryGroup& group, int span, int from, int to,
                  Scores scores, float*, float* span_peaks) {
      float* peaks = span_peaks + span * peak_floats;
      for (int q = 0; q < group.count; ++q) peaks[q] = -kInfinity;
      if (from < to) scratch.scorer.score(group, from, to, scores, peaks);
    });
    each_span([&](Scratch& scratch, const QueryGroup& group, int, int from, int to, Scores scores,
                  float* segment_sums, float* span_peaks) {
      float peaks[kGroupQueries];
      join_peaks(group, span_peaks, peaks);
      if (from < to) scratch.summer.prefetch_first(group, from);
      for (; from < to; from += kSegment) {
        float* sums = segment_sums + from / kSegment * sums_floats_;
        std::memset(sums, 0, sums_floats_ * sizeof(float));
        scratch.summer.add(group, from, to, scores, peaks, sums);
      }
    });
    pool_.run(groups_, 0, [&](int index, std::byte*) {
      const QueryGroup group = group_at(index);
      float* sums = shared + index * group_floats + score_floats_;
      for (int segment = 1; segment * kSegment < group.end; ++segment) {
        for (size_t i = 0; i < sums_floats_; i += kLanes)
          store(sums + i, load(sums + i) + load(sums + segment * sums_floats_ + i));
      }
      float peaks[kGroupQueries];
      join_peaks(group, sums + all_sums, peaks);
      write_attended(group, peaks, sums);
    });
  }

  ThreadPool& pool_;
  const AttentionArgs& args_;
  int parts_ = 0, groups_ = 0;  // a part has a group for each KV head
  int most_queries_ = 0, longest_ = 0;
  size_t score_floats_, sums_floats_;
  Part* part_list_ = nullptr;
};

inline void attention(ThreadPool& pool, const AttentionArgs& args) {
  with_format(args.cache.type, [&]<class Format> {
    write_cache<Format>(pool, args);
    Attention<Format>(pool, args).run();
  });
}

}  // namespace samebit::SAMEBIT_ISA
