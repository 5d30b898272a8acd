// Anthropic's Messages API. The readers tokenise, so keep them off the network thread. They throw a RequestError.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/field.h"
#include "server/reply_writer.h"
#include "server/served_model.h"

namespace headrace {

Job read_anthropic_message(const Field& body, std::string_view request_id_header, const ServedModel& model);
std::string answer_count_tokens(const Field& body, const ServedModel& model);

std::shared_ptr<ReplyWriter> make_anthropic_writer(const std::string& id, const std::string& model_name);

}  // namespace headrace
