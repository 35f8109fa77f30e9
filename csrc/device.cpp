#include "device.h"

#include <algorithm>
#include <utility>

#include "require.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace samebit {

// clang-format off
namespace avx512vnni { extern const IntegerLinears kLinears; }
namespace avx512 { extern const KernelSet kKernels; }
namespace avx2vnni { extern const IntegerLinears kLinears; }
namespace avx2 { extern const KernelSet kKernels; }
namespace neondot { extern const IntegerLinears kLinears; }
namespace neon { extern const KernelSet kKernels; }
namespace portable { extern const KernelSet kKernels; }
namespace portable16 { extern const KernelSet kKernels; }
// clang-format on

namespace {

[[maybe_unused]] KernelSet with_dot(KernelSet set, const char* name, IntegerLinears linears) {
  set.name = name;
  set.integer_linears = linears;
  return set;
}

std::vector<KernelSet> find_supported() {
  std::vector<KernelSet> sets;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni"))
        sets.push_back(with_dot(avx512::kKernels, "avx512vnni", avx512vnni::kLinears));
      sets.push_back(avx512::kKernels);
    }
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI))
      sets.push_back(with_dot(avx2::kKernels, "avx2vnni", avx2vnni::kLinears));
    sets.push_back(avx2::kKernels);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    sets.push_back(with_dot(neon::kKernels, "neondot", neondot::kLinears));
  sets.push_back(neon::kKernels);
#endif
  sets.push_back(portable::kKernels);
#if defined(__x86_64__)
  sets.push_back(portable16::kKernels);
#endif
  return sets;
}

const std::vector<KernelSet>& supported() {
  static const std::vector<KernelSet> sets = find_supported();
  return sets;
}

const KernelSet& find_kernel_set(const std::string& name) {
  for (const KernelSet& set : supported()) {
    if (name == set.name) return set;
  }
  throw std::invalid_argument("this CPU cannot run the kernel set " + name);
}

int checked_threads(int threads) {
  require(threads > 0, "threads must be positive");
  return threads;
}

const Linear& linear_for(const KernelSet& kernels, const PackedMatrix& weight) {
  const WeightType type = weight.type;
  if (type == WeightType::kIntegers) {
    const IntegerLinears& linears = kernels.integer_linears;
    return kIntegerKinds[weight.integers.kind].is_coarse ? linears.coarse : linears.integers;
  }
  if (type == WeightType::kInt16) return kernels.integer_linears.int16;
  return type == WeightType::kInt8 ? kernels.integer_linears.int8 : kernels.linear_floats;
}

bool need_the_same_x(const KernelSet& kernels, const PackedMatrix& a, const PackedMatrix& b) {
  return &linear_for(kernels, a) == &linear_for(kernels, b) && !a.input_order && !b.input_order &&
         a.integers.kind == b.integers.kind && a.integers.zero == b.integers.zero;
}

}  // namespace

Rows Device::DeviceLock::gathered(Rows x, const int32_t* order) const {
  const size_t width = x.width;
  auto* out = reinterpret_cast<float*>(gathered_.reserve(x.count * width * sizeof(float)));
  pool.run(x.count, 0, [&](int row, std::byte*) {
    if (x.pending.run) x.pending.run(x.pending.context, row);
    const float* given = x.data + (x.order ? x.order[row] : row) * width;
    for (size_t i = 0; i < width; ++i) out[row * width + i] = given[order[i]];
  });
  return {out, x.count, x.width};
}

void Device::DeviceLock::linear(Rows x, const Projection* projections, int count) const {
  for (int begin = 0, end; begin < count; begin = end, x.pending = {}) {
    const PackedMatrix& first = *projections[begin].weight;
    end = begin + 1;
    while (end < count && need_the_same_x(kernels, first, *projections[end].weight)) ++end;
    linear_for(kernels, first)
        .dense(pool, first.input_order ? gathered(x, first.input_order) : x, projections + begin,
               end - begin);
  }
}

void Device::DeviceLock::expert_linear(Rows x, const std::vector<ExpertProjection>& experts) const {
  const PackedMatrix& first = *experts.front().projection.weight;
  const auto is_like_first = [&](const ExpertProjection& other) {
    return need_the_same_x(kernels, first, *other.projection.weight);
  };
  if (std::ranges::all_of(experts, is_like_first)) {
    const int count = static_cast<int>(experts.size());
    return linear_for(kernels, first).experts(pool, x, experts.data(), count);
  }
  for (ExpertProjection expert : experts) {
    const PackedMatrix& weight = *expert.projection.weight;
    const Rows own{x.data, expert.rows, x.width, {}, x.order + std::exchange(expert.first_row, 0)};
    linear_for(kernels, weight)
        .experts(pool, weight.input_order ? gathered(own, weight.input_order) : own, &expert, 1);
  }
}

std::vector<std::string> supported_kernel_sets() {
  std::vector<std::string> names;
  for (const KernelSet& set : supported()) names.emplace_back(set.name);
  return names;
}

Device::Device(const std::string& kernel_set, int threads, std::vector<int> nodes)
    : kernels(find_kernel_set(kernel_set)),
      weights(std::make_shared<Arena>(std::move(nodes))),
      pool_(checked_threads(threads)) {}

void Device::read_memory(const float* data, size_t count, int streams) {
  require(streams > 0, "streams must be positive");
  const DeviceLock lock(*this);
  const int tasks = 16 * pool_.size();
  const size_t part = count / tasks;
  pool_.run(tasks, 0,
            [&](int task, std::byte*) { kernels.read_memory(data + task * part, part, streams); });
}

void Device::multiply_add(int64_t operations) {
  const DeviceLock lock(*this);
  const int tasks = 16 * pool_.size();
  pool_.run(tasks, 0, [&](int, std::byte*) { kernels.multiply_add(operations / tasks); });
}

}  // namespace samebit
