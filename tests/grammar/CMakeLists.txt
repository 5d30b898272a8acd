headrace_test(grammar_test SOURCES grammar_test.cc ../text/tiny_tokenizer.cc LIBRARIES headrace_grammar)
