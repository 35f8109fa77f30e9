#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "arena.h"
#include "float_mode.h"
#include "kernel_set.h"
#include "pages.h"

namespace samebit {

// The kernel sets that this CPU can run, fastest first.
std::vector<std::string> supported_kernel_sets();

// Wraps `body` by reference, so `body` must outlive the result.
template <class Body>
RowWork row_work(const Body& body) {
  return {[](const void* context, int row) { (*static_cast<const Body*>(context))(row); }, &body};
}

// A kernel set and the threads that run it.
class Device {
 public:
  Device(const std::string& kernel_set, int threads, std::vector<int> nodes);

  // Gives one thread exclusive use of the device, in the strict float mode.
  class DeviceLock {
   public:
    explicit DeviceLock(Device& device)
        : kernels(device.kernels),
          pool(device.pool_),
          workspace(device.workspace_),
          gathered_(device.gathered_),
          lock_(device.mutex_) {}

    void linear(Rows x, const Projection* projections, int count) const;
    // `x` must have an order.
    void expert_linear(Rows x, const std::vector<ExpertProjection>& experts) const;

    const KernelSet& kernels;
    ThreadPool& pool;
    Pages& workspace;  // memory that lasts through several kernels of one op

   private:
    Rows gathered(Rows x, const int32_t* order) const;

    Pages& gathered_;
    const std::lock_guard<std::mutex> lock_;
    const StrictFloatMode mode_;
  };

  // For benchmarks: the threads together read `data`, or do `operations` multiply-adds.
  void read_memory(const float* data, size_t count, int streams);
  void multiply_add(int64_t operations);

  const KernelSet& kernels;
  const std::shared_ptr<Arena> weights;

 private:
  ThreadPool pool_;
  Pages workspace_, gathered_;
  std::mutex mutex_;
};

}  // namespace samebit
