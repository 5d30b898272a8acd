// POST /v1/chat/completions. The other dialects of chat come here too, through ChatBody.
#pragma once

#include <optional>
#include <string_view>

#include "server/field.h"
#include "server/reply_writer.h"
#include "server/request.h"
#include "server/served_model.h"

namespace headrace {

// These tokenise, so keep them off the network thread. They throw a RequestError.
ValidRequest validate_chat(const Field& body, std::optional<int> default_max_tokens, const ServedModel& model);
Job read_chat_completion(const Field& body, std::string_view request_id_header, const ServedModel& model);

}  // namespace headrace
