"""The routes, with their request bodies and answers: SGLang's, OpenAI's and Anthropic's."""
