#include "cuda/replay.h"

#include <algorithm>

namespace fastrl::cuda {
namespace {

void SumAbove(Queue& queue, const Sampler& sampler, const int64_t* ids, size_t count) {
  for (int level = 1; level < sampler.tree.levels; ++level) {
    queue.Run(SumAncestors{sampler.ring, sampler.tree, level, ids, count});
  }
}

void GatherFields(Queue& queue, const Replay& replay, const Samples& out, size_t first_row,
                  size_t rows) {
  Gather gather{replay.sampler.ring, replay.sampler.scratch, out.id + first_row, 0, {}};
  for (size_t i = 0; i < replay.fields.size(); ++i) {
    const replay::FieldPlace& place = replay.fields[i];
    const Table& table = replay.tables[place.table];
    const size_t row_bytes = place.depth * place.bytes;
    std::byte* target = out.fields[i] + first_row * row_bytes;
    const unsigned width = WidestWord(place.bytes, place.offset, table.item_bytes,
                                      reinterpret_cast<uintptr_t>(target));
    const size_t end_thread = gather.threads() + rows * row_bytes / width;
    gather.arrays[gather.num_arrays++] = {place, table, target, width, end_thread};
    if (gather.num_arrays == Gather::kMostArrays || i + 1 == replay.fields.size()) {
      queue.Run(gather);
      gather.num_arrays = 0;
    }
  }
}

}  // namespace

void Replay::Apply(Queue& queue, const std::byte* packet, std::span<const replay::Section> sections,
                   int64_t added) const {
  queue.Run(SetFill{sampler.ring.fill, {added, static_cast<Slot>(added % sampler.ring.capacity)}});
  for (const replay::Section& section : sections) {
    const auto* indices = reinterpret_cast<const int64_t*>(packet + section.indices_offset);
    if (section.table < tables.size()) {
      const Table& table = tables[section.table];
      const std::byte* items = packet + section.items_offset;
      const unsigned width = WidestWord(table.item_bytes, reinterpret_cast<uintptr_t>(items));
      queue.Run(Insert{table, indices, items, section.count, width});
    } else if (sampler.prioritized()) {
      queue.Run(Admit{sampler, indices, section.count});
      SumAbove(queue, sampler, indices, section.count);
    }
  }
}

void Replay::SumLeaves(Queue& queue) const {
  for (int level = 1; level < sampler.tree.levels; ++level) {
    queue.Run(SumLevel{sampler.tree, level});
  }
}

void Replay::Sample(Queue& queue, const Samples& out, Scalar beta) const {
  for (size_t batch = 0; batch < out.batches; batch += Scratch::kMostBatches) {
    const size_t first = batch * out.batch_size;
    const Draw draw{.sampler = sampler,
                    .batches = std::min(out.batches - batch, Scratch::kMostBatches),
                    .batch_size = out.batch_size,
                    .beta = beta,
                    .gamma = gamma,
                    .id = out.id + first,
                    .reward = out.reward + first,
                    .discount = out.discount + first,
                    .weight = out.weight + first};
    queue.Run(BeginDraw{draw});
    queue.Run(DrawIds{draw});
    queue.Run(ScoreWindows{draw});
    GatherFields(queue, *this, out, first, draw.threads());
  }
}

void Replay::UpdatePriorities(Queue& queue, const int64_t* ids, const float* priorities,
                              uint32_t count) const {
  const PriorityUpdate update{sampler, ids, priorities, count, alpha, eps};
  queue.Run(ClaimLeaves{update});
  queue.Run(WriteLeaves{update});
  queue.Run(ReportFirstBad{update});
  SumAbove(queue, sampler, ids, count);
}

}  // namespace fastrl::cuda
