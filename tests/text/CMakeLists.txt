headrace_test(text_test
  SOURCES
    chat_template_test.cc detokenizer_test.cc passage_cache_test.cc reply_parser_test.cc tiny_tokenizer.cc tokenizer_test.cc
  LIBRARIES headrace_text)
