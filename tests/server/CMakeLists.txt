headrace_test(server_test
  SOURCES api_test.cc http_test.cc json_test.cc ../engine/fake_backend.cc
  LIBRARIES headrace_server)
