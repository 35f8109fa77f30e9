// The ops of a `Program` for mixtures of experts.
#include <algorithm>
#include <numeric>

#include "program.h"
#include "require.h"

namespace samebit {
namespace {

// A batch's choices of experts, grouped by expert. Choice i is number i % chosen of row i / chosen.
struct Groups {
  Groups(const Buffer& routes, int rows, int experts) : starts(experts + 1) {
    const int chosen = routes.width / 2;
    const auto expert_of = [&](int choice) {
      const float number = routes.row(choice / chosen)[choice % chosen];
      require(number >= 0 && number < static_cast<float>(experts), "a route names no expert");
      return static_cast<int>(number);
    };
    choices.resize(size_t(rows) * chosen);
    for (int choice = 0; choice < rows * chosen; ++choice) ++starts[expert_of(choice)];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int choice = rows * chosen; choice-- > 0;) choices[--starts[expert_of(choice)]] = choice;
  }

  std::vector<int> starts;  // of each expert in `choices`, and then their end
  std::vector<int> choices;
};

}  // namespace

void Program::route(BufferPtr logits, bool renormalizes, Bias expert_scales, BufferPtr routes) {
  const int experts = logits->width, chosen = routes->width / 2;
  require(chosen > 0 && chosen <= experts && experts <= kMostExperts, "too many or few experts");
  require(!expert_scales || expert_scales->size() == size_t(experts), "an expert lacks its scale");
  expect(logits, experts);
  expect(routes, 2 * chosen);
  push_row_op(experts, [=, route = device_->kernels.route](int row) {
    float* own = routes->row(row);
    route(logits->row(row), experts, chosen, renormalizes, own);
    for (int i = 0; expert_scales && i < chosen; ++i)
      own[chosen + i] *= (*expert_scales)[static_cast<size_t>(own[i])];
  });
}

void Program::expert_linear(BufferPtr x, BufferPtr routes, std::vector<Experts> layers,
                            std::vector<BufferPtr> outs) {
  require(!layers.empty() && layers.size() == outs.size(), "each layer needs an output");
  const auto kept = std::make_shared<const std::vector<Experts>>(std::move(layers));
  const std::vector<MatrixPtr>& firsts = kept->front().first;
  require(!firsts.empty() && firsts.front(), "a layer has no experts");
  const int experts = static_cast<int>(firsts.size()), chosen = routes->width / 2;
  const int inputs = firsts.front()->inputs(), outputs = firsts.front()->outputs();
  require(chosen > 0 && capacity_ <= INT_MAX / chosen, "a batch has too many or few choices");
  expect(routes, 2 * chosen);
  expect(x, x->width == inputs ? inputs : chosen * inputs);
  std::vector<std::vector<Projection>> by_expert(experts);
  for (size_t i = 0; i < outs.size(); ++i) {
    const auto& [weights, biases] = (*kept)[i];
    require(outs[i] && weights.size() == size_t(experts) && biases.size() == size_t(experts),
            "each expert needs a matrix and a bias entry");
    expect(outs[i], chosen * outputs);
    for (int e = 0; e < experts; ++e) {
      require(weights[e] && weights[e]->inputs() == inputs && weights[e]->outputs() == outputs &&
                  (!biases[e] || biases[e]->size() == size_t(outputs)),
              "experts must have one shape");
      by_expert[e].push_back({&weights[e]->packed_for(device_->kernels),
                              biases[e] ? biases[e]->data() : nullptr, outs[i]->data()});
    }
  }
  push([=, owners = std::pair(kept, outs)](const DeviceLock& lock, Batch& batch) {
    const Groups groups(*routes, batch.rows(), experts);
    std::vector<int> order = groups.choices;
    if (x->width == inputs) {
      for (int& choice : order) choice /= chosen;
    }
    std::vector<ExpertProjection> used;
    for (int e = 0; e < experts; ++e) {
      const int first = groups.starts[e], rows = groups.starts[e + 1] - first;
      if (rows == 0) continue;
      for (const Projection& projection : by_expert[e])
        used.push_back({projection, first, rows, &groups.choices[first]});
    }
    lock.expert_linear({x->data(), batch.rows() * chosen, inputs, {}, order.data()}, used);
  });
}

void Program::combine(BufferPtr x, BufferPtr routes, BufferPtr out) {
  const int chosen = routes->width / 2, width = out->width;
  require(chosen > 0 && x->width % chosen == 0, "a row lacks some experts' results");
  expect(routes, 2 * chosen);
  expect(x, x->width);
  expect(out, x->width / chosen);
  push_row_op(x->width, [=, add_scaled = device_->kernels.add_scaled](int row) {
    float* total = out->row(row);
    std::fill_n(total, width, 0.0f);
    for (int i = 0; i < chosen; ++i)
      add_scaled(total, x->row(row) + i * width, width, routes->row(row)[chosen + i], total);
  });
}

}  // namespace samebit
