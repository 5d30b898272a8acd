headrace_library(text
  SOURCES
    added_token_finder.cc bpe.cc chat_template.cc detokenizer.cc json_call_reader.cc json_string.cc kimi_tiktoken.cc
    passage_cache.cc python_call_reader.cc python_json.cc python_repr.cc reply_builder.cc reply_format.cc
    reply_parser.cc reply_rules.cc splitter.cc tokenizer.cc tokenizer_json.cc tokenizer_loader.cc typescript_tools.cc
    unicode.cc worker_process.cc
  PUBLIC headrace_core
  PRIVATE Boost::headers PCRE2::8BIT Threads::Threads utf8proc::utf8proc)
