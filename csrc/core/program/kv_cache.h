// Writes one layer's paged KV cache. core/kernels.h gives the layout.
#pragma once

#include "core/program/operation.h"

namespace microscale {

struct KvCache {
  explicit KvCache(Fields& fields);

  // The columns of a head's page, and its size in elements of `dtype`.
  int64_t width() const { return layout.key_dim + (layout.is_latent ? 0 : layout.value_dim); }
  int64_t head_page_size() const {
    return kPage * (width() + (format ? width() / kCacheBlock : 0));
  }

  char* head_page(const Pool& pool, int64_t page, int64_t head) const {
    return pool.data + page * pool.entry_bytes + head * head_page_size() * size_of(dtype);
  }

  // Stores one head's key and value at `slot` of its page. `scratch` holds 2 * width() floats.
  void store(const Kernels& table, const float* key, const float* value, char* page, int64_t slot,
             float* scratch) const;

  int64_t heads, key_dim, value_dim;
  const Format* format;  // null for a cache of floats
  Dtype dtype;           // of the pool
  PageLayout layout;
};

}  // namespace microscale
