// OpenAI's Responses API, without stored state.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "server/field.h"
#include "server/http.h"
#include "server/reply_writer.h"
#include "server/served_model.h"

namespace headrace {

// It tokenises, so keep it off the network thread. It throws a RequestError, but answers a stream whose prompt is too
// long itself.
std::variant<HttpResponse, Job> read_response(const Field& body, std::string_view request_id_header,
                                              const ServedModel& model);

// Models know only functions. A custom tool is shown as one with this single parameter, a string.
inline constexpr std::string_view kCustomInput = "input";

// A tool as its client knows it.
struct DeclaredTool {
  std::string name;
  std::string space;  // Its namespace, if it has one.
  bool is_custom = false;
};

// What a response says apart from its output.
struct ResponseHead {
  std::string id;
  std::string model_name;
  std::vector<std::pair<std::string_view, std::string>> settings;  // Those that it repeats, each as JSON.
  std::map<std::string, DeclaredTool, std::less<>> tools;          // By the name that the model sees.
};

std::shared_ptr<ReplyWriter> make_responses_writer(ResponseHead head);

}  // namespace headrace
