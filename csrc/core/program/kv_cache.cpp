#include "core/program/kv_cache.h"

#include <cstring>

#include "core/staging.h"

namespace microscale {
namespace {

// Writes `count` elements to lane `slot` of consecutive vectors.
template <class Word>
void scatter(const void* from, int64_t count, void* to, int64_t slot) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<Word*>(to)[i * kPage + slot] = static_cast<const Word*>(from)[i];
}

}  // namespace

KvCache::KvCache(Fields& fields)
    : heads(fields.integer("kv_heads")),
      key_dim(fields.integer("head_dim")),
      value_dim(fields.integer("value_dim")),
      format(find_activation_format(fields.text("cache_format"))),
      dtype(fields.dtype("cache_dtype")) {
  const int64_t unit = format ? kCacheBlock : kPage;
  layout = {round_up(key_dim, unit), round_up(value_dim, unit), fields.flag("is_latent")};
  require(!layout.is_latent || value_dim <= key_dim, "latent values are wider than their keys");
  if (!format) return;
  require(format->scale == Scale::kE8M0 && (format->element == kInt8 || format->element == kE4M3),
          "cache_format is not mxint8 or mxfp8_e4m3");
  dtype = Dtype::kUint8;
}

void KvCache::store(const Kernels& table, const float* key, const float* value, char* page,
                    int64_t slot, float* scratch) const {
  const int64_t columns = width(), blocks = columns / kCacheBlock, size = size_of(dtype);
  std::fill_n(scratch, columns, 0.0f);
  std::copy_n(key, key_dim, scratch);
  if (!layout.is_latent) std::copy_n(value, value_dim, scratch + layout.key_dim);

  auto* const stored = reinterpret_cast<uint8_t*>(scratch + columns);
  if (format) {
    table.encode({format, blocks, 1, 0, 1.0f}, format->default_rule, scratch, Dtype::kFloat32,
                 stored, stored + columns);
    scatter<uint8_t>(stored + columns, blocks, page + columns * kPage, slot);
  } else {
    table.from_floats(scratch, columns, stored, dtype);
  }
  const int64_t transposed = layout.is_latent ? 0 : layout.key_dim, rest = columns - transposed;
  const auto scatter_keys = size == 4   ? scatter<uint32_t>
                            : size == 2 ? scatter<uint16_t>
                                        : scatter<uint8_t>;
  scatter_keys(stored, transposed, page, slot);
  std::memcpy(page + (transposed * kPage + slot * rest) * size, stored + transposed * size,
              size_t(rest * size));
}

}  // namespace microscale
