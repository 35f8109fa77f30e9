// The module samebit.backends.cpu._native. `make lint` generates its type stub.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "resize.h"
#include "sampler.h"
#include "scalar_math.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace samebit {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Element>
using FlatArray = nb::ndarray<const Element, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

using WritableBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Value>
void read(nb::handle object, const char* name, Value& value) {
  value = nb::cast<Value>(object.attr(name));
}

SamplerInput sampler_input_from(nb::handle object) {
  SamplerInput draw;
  draw.noise.seed = static_cast<uint64_t>(nb::cast<int64_t>(object.attr("seed")));
  read(object, "choice", draw.noise.choice);
  read(object, "position", draw.noise.position);
  read(object, "temperature", draw.temperature);
  read(object, "top_k", draw.top_k);
  read(object, "top_p", draw.top_p);
  read(object, "min_p", draw.min_p);
  read(object, "repetition_penalty", draw.repetition_penalty);
  read(object, "frequency_penalty", draw.frequency_penalty);
  read(object, "presence_penalty", draw.presence_penalty);
  read(object, "prompt_ids", draw.prompt_ids);
  read(object, "output_ids", draw.output_ids);
  read(object, "biases", draw.biases);
  read(object, "banned_ids", draw.banned_ids);
  read(object, "allowed_ids", draw.allowed_ids);
  if (const nb::object bits = object.attr("allowed_bits"); !bits.is_none()) {
    const auto bytes = nb::cast<nb::bytes>(bits);
    const auto* first = static_cast<const uint8_t*>(bytes.data());
    draw.allowed_bits.emplace(first, first + bytes.size());
  }
  read(object, "processed_logprobs", draw.processed_logprobs);
  read(object, "forced_id", draw.forced_id);
  return draw;
}

IntegerFormat format_from(nb::handle object, WeightType factor_type) {
  IntegerFormat format{.bits = 0, .group = 0, .factor_type = factor_type};
  read(object, "bits", format.bits);
  read(object, "group", format.group);
  read(object, "zero", format.zero);
  read(object, "table", format.table);
  read(object, "has_zero_points", format.has_zero_points);
  read(object, "has_offsets", format.has_offsets);
  read(object, "multiplier_bits", format.multiplier_bits);
  read(object, "multiplier_zero", format.multiplier_zero);
  return format;
}

using PythonCollective = nb::typed<nb::callable, void(nb::object, nb::object)>;

// The arrays that `function` is given are valid only during the call.
Collective collective_from(PythonCollective function) {
  return [function](Rows in, Rows out) {
    const nb::gil_scoped_acquire held;
    const auto view = [](Rows rows) {
      return nb::ndarray<nb::numpy, float>(rows.data, {size_t(rows.count), size_t(rows.width)})
          .cast(nb::rv_policy::reference);
    };
    function(view(in), view(out));
  };
}

using PythonJoin = std::optional<std::pair<int, PythonCollective>>;
using PythonLogitsRequest = std::tuple<int, nb::object, std::optional<int>>;

std::vector<std::optional<SamplerOutput>> sample(Device& device, const Matrix& head,
                                                 const Buffer& hidden,
                                                 const std::vector<PythonLogitsRequest>& given,
                                                 const PythonJoin& given_join,
                                                 std::optional<float> cap) {
  std::optional<Join> join;
  if (given_join) join = {given_join->first, collective_from(given_join->second)};
  std::vector<LogitsRequest> requests;
  requests.reserve(given.size());
  for (const auto& [row, token, num_logprobs] : given) {
    if (nb::isinstance<nb::int_>(token)) {
      requests.push_back({row, nb::cast<int>(token), num_logprobs});
    } else {
      requests.push_back({row, sampler_input_from(token), num_logprobs});
    }
  }
  const nb::gil_scoped_release released;
  return sample_tokens(device, head, hidden, requests, join, cap);
}

using PythonWindow = std::optional<std::pair<int, std::vector<int>>>;
using PythonStates = std::pair<std::optional<int>, std::vector<std::pair<int, int>>>;
using PythonRows = std::vector<std::pair<int, nb::bytes>>;
using PythonImages = std::tuple<PythonRows, std::vector<int>, std::vector<std::pair<int, int>>>;
using PythonChunk =
    std::tuple<int, std::vector<int>, std::optional<int>, std::vector<int>, PythonWindow,
               PythonStates, PythonRows, std::optional<std::shared_ptr<Adapter>>,
               std::optional<PythonImages>>;

std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

std::vector<int> run(Program& program, std::vector<PythonChunk> given, int block_size,
                     std::vector<int> kept_rows, int stage, int part, int parts) {
  std::vector<ChunkInput> chunks;
  for (auto& [start, token_ids, second_text, blocks, window, states, embeddings, adapter, images] :
       given) {
    ChunkInput& chunk = chunks.emplace_back();
    chunk.start = start, chunk.token_ids = std::move(token_ids);
    chunk.second_text = second_text;
    chunk.blocks = {0, std::move(blocks)};
    if (window) chunk.window = {window->first, std::move(window->second)};
    chunk.state = states.first;
    for (const auto& [position, slot] : states.second)
      chunk.state_writes.push_back({position - start, slot});
    for (const auto& [position, data] : embeddings)
      chunk.embeddings.push_back({position, span_of(data)});
    chunk.adapter = adapter ? adapter->get() : nullptr;
    if (!images) continue;
    auto& [features, coordinates, two_way] = *images;
    chunk.images = {{}, std::move(coordinates), std::move(two_way)};
    for (const auto& [position, data] : features)
      chunk.images.features.push_back({position, span_of(data)});
  }
  const nb::gil_scoped_release released;
  return program.run(chunks, block_size, std::move(kept_rows), {stage, part, parts});
}

using PythonTable = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void look_up(Program& program, PythonTable table, LookUp by, std::optional<int> padding_id,
             Program::BufferPtr out) {
  const std::shared_ptr<const float> data(std::make_shared<PythonTable>(table), table.data());
  const int rows = static_cast<int>(table.shape(0)), width = static_cast<int>(table.shape(1));
  program.look_up({data, rows, width}, by, padding_id, out);
}

using ByteView = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;

// Each part keeps the matrix alive.
std::pair<nb::bytes, std::vector<ByteView>> image_of(const Matrix& matrix) {
  const auto [head, parts] = matrix.image();
  std::vector<ByteView> views;
  for (const auto part : parts) {
    if (!part.empty()) views.push_back(ByteView(part.data(), {part.size()}, nb::find(matrix)));
  }
  return {nb::bytes(head.data(), head.size() * sizeof(uint32_t)), views};
}

void adopt(Matrix& matrix, FlatArray<uint8_t> image, bool copies) {
  const std::shared_ptr<const std::byte> data(std::make_shared<FlatArray<uint8_t>>(image),
                                              reinterpret_cast<const std::byte*>(image.data()));
  std::optional<nb::gil_scoped_release> released;
  if (copies) released.emplace();
  matrix.adopt(data, image.size(), copies);
}

template <class Layer>
nb::class_<Layer> bind_cache(nb::module_& module, const char* name) {
  return nb::class_<Layer>(module, name)
      .def("save",
           [](const Layer& self, int first_slot, const WritableBytes& out) {
             self.save(first_slot, std::as_writable_bytes(std::span(out.data(), out.size())));
           })
      .def("restore",
           [](Layer& self, int first_slot, const FlatArray<uint8_t>& saved) {
             self.restore(first_slot, std::as_bytes(std::span(saved.data(), saved.size())));
           })
      .def("discard", &Layer::discard)
      .def_static("bytes_per_slot", &Layer::bytes_per_slot);
}

void bind_tensors(nb::module_& module) {
  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::kBf16)
      .value("float16", WeightType::kF16)
      .value("float32", WeightType::kF32)
      .value("fp8", WeightType::kFp8)
      .value("int8", WeightType::kInt8);

  nb::enum_<CacheType>(module, "CacheType")
      .value("float16", CacheType::kF16)
      .value("fp8", CacheType::kFp8);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<const Device&, WeightType, int, int, std::optional<int>>(), "device"_a,
           "type"_a, "outputs"_a, "inputs"_a, "group"_a.none())
      .def("__init__",
           [](Matrix* self, const Device& device, nb::handle format, WeightType factor_type,
              int outputs, int inputs) {
             new (self) Matrix(device, format_from(format, factor_type), outputs, inputs);
           })
      .def_prop_ro("outputs", &Matrix::outputs)
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("size_bytes", &Matrix::size_bytes)
      .def("finalize", &Matrix::finalize, WithoutGil())
      .def("image", &image_of)
      .def("adopt", &adopt)
      .def("fill_quantized_from", &Matrix::fill_quantized_from, WithoutGil())
      .def(
          "fill",
          [](Matrix& self, int first_output, const FlatArray<uint8_t>& rows) {
            self.fill(first_output, std::as_bytes(std::span(rows.data(), rows.size())));
          },
          WithoutGil())
      .def(
          "fill_scales",
          [](Matrix& self, int first_output, const FlatArray<float>& rows) {
            self.fill_scales(first_output, {rows.data(), rows.size()});
          },
          WithoutGil())
      .def(
          "fill_integers",
          [](Matrix& self, int first_output, const FlatArray<uint8_t>& codes,
             const FlatArray<uint8_t>& factors, const FlatArray<uint8_t>& smalls) {
            self.fill_integers(first_output, {codes.data(), codes.size()},
                               std::as_bytes(std::span(factors.data(), factors.size())),
                               {smalls.data(), smalls.size()});
          },
          WithoutGil())
      .def("order_inputs",
           [](Matrix& self, const FlatArray<int32_t>& order) {
             self.order_inputs({order.data(), order.size()});
           })
      .def(
          "fill_quantized",
          [](Matrix& self, int first_output, const FlatArray<float>& rows) {
            self.fill_quantized(first_output, {rows.data(), rows.size()});
          },
          WithoutGil());

  nb::class_<Adapter>(module, "Adapter").def(nb::init<>()).def("add", &Adapter::add);

  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<int, int>())
      .def(
          "view",
          [](Buffer& self) {
            return nb::ndarray<nb::numpy, float>(self.data(),
                                                 {size_t(self.capacity), size_t(self.width)});
          },
          nb::rv_policy::reference_internal);

  bind_cache<StateLayer>(module, "StateLayer")
      .def(nb::init<const Device&, int, int, int, int, int>());

  bind_cache<KVLayer>(module, "KVLayer")
      .def(nb::init<CacheType, int, int, int>())
      .def_prop_ro("type", [](const KVLayer& self) { return self.layout().type; })
      .def(
          "view",
          [](KVLayer& self) {
            return nb::ndarray<nb::numpy, uint8_t>(self.layout().data, {self.size()});
          },
          nb::rv_policy::reference_internal);
}

template <class Byte>
using Picture = nb::ndarray<Byte, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

template <class Byte>
Pixels<Byte> pixels_of(const Picture<Byte>& picture) {
  return {picture.data(), static_cast<int>(picture.shape(0)), static_cast<int>(picture.shape(1))};
}

void bind_resize(nb::module_& module) {
  nb::enum_<Filter>(module, "Filter")
      .value("lanczos", Filter::kLanczos)
      .value("bilinear", Filter::kBilinear)
      .value("bicubic", Filter::kBicubic);
  module.def(
      "resize",
      [](const Picture<const uint8_t>& from, const Picture<uint8_t>& to, Filter filter) {
        resize(pixels_of(from), pixels_of(to), filter);
      },
      WithoutGil());
}

void bind_program(nb::module_& module) {
  nb::class_<Rotary>(module, "Rotary")
      .def(nb::init<std::vector<double>, double, std::vector<int>>());

  nb::enum_<LookUp>(module, "LookUp")
      .value("token", LookUp::kToken)
      .value("position", LookUp::kPosition)
      .value("token_type", LookUp::kTokenType);

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>, int>())
      .def("embed", &Program::embed)
      .def("linear", &Program::linear)
      .def("norm", &Program::norm, "kind"_a, "x"_a, "weight"_a, "epsilon"_a, "bias"_a.none(),
           "out"_a)
      .def("activate", &Program::activate)
      .def("look_up", &look_up, "table"_a, "by"_a, "padding_id"_a.none(), "out"_a)
      .def("encoder_attention", &Program::encoder_attention, "queries"_a, "keys"_a, "values"_a,
           "head_dim"_a, "distance_bias"_a.none(), "out"_a)
      .def("pool", &Program::pool)
      .def("elementwise", &Program::elementwise)
      .def("scale", &Program::scale)
      .def("columns", &Program::columns)
      .def("rotations", &Program::rotations)
      .def("rope", &Program::rope)
      .def("attention", &Program::attention, "queries"_a, "keys"_a.none(), "values"_a.none(),
           "cache"_a, "window"_a.none(), "scale"_a.none(), "key_bias"_a.none(), "sinks"_a.none(),
           "is_two_way"_a, "out"_a)
      .def("gated_delta", &Program::gated_delta)
      .def("route", &Program::route, "logits"_a, "renormalizes"_a, "expert_scales"_a.none(),
           "routes"_a)
      .def("expert_linear", &Program::expert_linear)
      .def("combine", &Program::combine)
      .def("collective",
           [](Program& self, Program::BufferPtr x, PythonCollective function,
              Program::BufferPtr out) { self.collective(x, collective_from(function), out); })
      .def("narrow", &Program::narrow)
      .def("clamp", &Program::clamp)
      .def("image_features", &Program::image_features)
      .def("pause", &Program::pause)
      .def("run", &run, "chunks"_a, "block_size"_a, "kept_rows"_a, "stage"_a = 0, "part"_a = 0,
           "parts"_a = 1);
}

}  // namespace
}  // namespace samebit

NB_MODULE(_native, module) {
  using namespace samebit;
  // An engine that is still open at exit is not a leak worth a page of warnings.
  nb::set_leak_warnings(false);

  module.def("supported_kernel_sets", &supported_kernel_sets);
  module.def("gumbel", &gumbel);
  module.attr("IMAGE_ALIGNMENT") = Matrix::kImageAlignment;

  nb::class_<SamplerOutput>(module, "SamplerOutput")
      .def_ro("token_id", &SamplerOutput::token_id)
      .def_ro("logprob", &SamplerOutput::logprob)
      .def_ro("rank", &SamplerOutput::rank)
      .def_ro("top", &SamplerOutput::top);

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int, std::vector<int>>())
      .def("sample", &sample, "head"_a, "hidden"_a, "queries"_a, "join"_a.none(), "cap"_a.none())
      .def("multiply_add", &Device::multiply_add, WithoutGil())
      .def(
          "read_memory",
          [](Device& self, const FlatArray<float>& data, int streams) {
            self.read_memory(data.data(), data.size(), streams);
          },
          WithoutGil());

  bind_tensors(module);
  bind_program(module);
  bind_resize(module);
}
