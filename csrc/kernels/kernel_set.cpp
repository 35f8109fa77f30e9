// Compiled once for each instruction set, into the namespace that SAMEBIT_ISA names.
#include "kernels/attention.h"
#include "kernels/embed.h"
#include "kernels/encoder_attention.h"
#include "kernels/float_tiles.h"
#include "kernels/gated_delta.h"
#include "kernels/int4.h"
#include "kernels/integer_linears.h"
#include "kernels/peaks.h"
#include "kernels/router.h"
#include "kernels/rowwise.h"
#include "kernels/vocabulary.h"

#define SAMEBIT_QUOTE(name) #name
#define SAMEBIT_NAME(name) SAMEBIT_QUOTE(name)

namespace samebit::SAMEBIT_ISA {

extern const KernelSet kKernels{
    .name = SAMEBIT_NAME(SAMEBIT_ISA),
    .panel_width = kPanelWidth,
    .pack = pack,
    .quantize_fp8 = quantize_fp8,
    .pack_int4 = pack_int4,
    .pack_int8 = pack_int8,
    .pack_int16 = pack_int16,
    .pack_integers = pack_integers,
    .compressed_block_bytes = compressed_block_bytes,
    .compress_segment = compress_segment,
    .read_panel = read_panel,
    .embed = embed,
    .linear_floats = kLinear<FloatTiles>,
    .integer_linears = kIntegerLinears,
    .attention = attention,
    .encoder_attention = encoder_attention,
    .gated_delta = gated_delta,
    .finish = finish,
    .norms = kNorms,
    .activations = kActivations,
    .elementwise = kElementwise,
    .add_scaled = add_scaled,
    .scale = scale,
    .soft_cap = soft_cap,
    .rope = rope,
    .route = route,
    .all_finite = all_finite,
    .maximum = maximum,
    .sum_exp = sum_exp,
    .temper = temper,
    .total_mass = total_mass,
    .count_above = count_above,
    .random_bits = random_bits,
    .read_memory = read_memory,
    .multiply_add = multiply_add,
};

}  // namespace samebit::SAMEBIT_ISA
