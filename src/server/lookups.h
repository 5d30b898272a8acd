// The routes that need no engine. Each returns the JSON of its reply, or throws a RequestError.
#pragma once

#include <cstdint>
#include <string>

#include "server/field.h"
#include "server/served_model.h"

namespace headrace {

std::string answer_tokenize(const Field& body, const ServedModel& model);
std::string answer_detokenize(const Field& body, const ServedModel& model);
std::string answer_tokenizer_info(const ServedModel& model);
std::string answer_models(const ServedModel& model, int64_t created);
std::string answer_version();

}  // namespace headrace
