headrace_library(server
  SOURCES
    anthropic_request.cc anthropic_writer.cc chat_body.cc part_writer.cc responses_request.cc responses_writer.cc
    api.cc api_error.cc chat_completions.cc choice.cc completions.cc conversation.cc dispatcher.cc field.cc http.cc
    json_writer.cc kimi_k3_prompt.cc logprobs.cc lookups.cc messages.cc metrics.cc openai.cc output_rules.cc
    http_site.cc random_id.cc request.cc response_format.cc served_model.cc server.cc speculative_config.cc
    kv_transfer_config.cc kv_transfer_params.cc json_parser.cc prefix_caching.cc tool_choice.cc worker_pool.cc
  PUBLIC headrace_backend headrace_engine headrace_grammar headrace_models headrace_ranks headrace_text headrace_transfer
  PRIVATE headrace_cpu_threads headrace_hub Boost::headers prometheus-cpp::core spdlog::spdlog Threads::Threads)
set_source_files_properties(lookups.cc PROPERTIES COMPILE_DEFINITIONS HEADRACE_VERSION="${PROJECT_VERSION}")
