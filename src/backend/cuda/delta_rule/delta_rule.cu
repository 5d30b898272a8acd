#include <stdexcept>

#include "backend/cuda/delta_rule/chunk.cuh"
#include "backend/cuda/delta_rule/decode.cuh"
#include "backend/cuda/delta_rule/delta_rule.h"

namespace headrace::cuda {

size_t delta_rule_workspace_bytes(int heads, const StepLimits& limits) {
  return sizeof(delta_rule::Record) * heads * delta_rule::Records::first_chunk(limits.tokens, limits.rows);
}

void delta_rule_decode(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  // Whether each block of the clusters can have a multiprocessor to itself.
  const bool few = rows.count * args.heads * delta_rule::kFewRowsCluster <= multiprocessor_count();
  (few ? delta_rule::decode_few_rows : delta_rule::decode_many_rows)(args, rows, stream);
}

void delta_rule_prefill(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream) {
  using namespace delta_rule;
  int end_token = 0;
  int chunks = 0;
  for (int index = 0; index < rows.count; ++index) {
    const DeviceRow& row = rows.host_rows[index];
    if (row.first_token < end_token)
      throw std::logic_error("delta_rule_prefill: rows are not in the order of their tokens");
    end_token = row.first_token + row.token_count;
    chunks = Records::first_chunk(row.first_token, index) + ceil_div(row.token_count, kChunkTokens);
  }
  const Records records{static_cast<Record*>(args.workspace), args.heads, chunks};
  prepare_chunks(args, rows, records, stream);
  recur_over_chunks(args, rows, records, stream);
  finish_chunks(args, rows, records, stream);
}

}  // namespace headrace::cuda
