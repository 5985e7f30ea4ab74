// Continues a prompt of token ids on two ranks, and prints each new id as it is sampled.
//
//   build/release/bin/generate MODEL_FOLDER 1318 18926 432

#include <moiety/engine.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    moiety::Request request{.params = {.temperature = 0, .max_tokens = 32}};
    for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));

    moiety::Engine engine({.model = argv[1], .data_parallel_size = 2});
    const std::vector<moiety::RequestId> ids = engine.Submit({request});
    for (bool finished = false; !finished;) {
      for (const moiety::Output& output : engine.Poll(ids, std::chrono::seconds(1))) {
        if (output.finish_reason == moiety::FinishReason::kError) throw moiety::Error(output.error);
        for (const moiety::TokenId token : output.token_ids) std::cout << token << ' ' << std::flush;
        finished = output.finished();
      }
    }
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
