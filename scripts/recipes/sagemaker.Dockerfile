# From your project's folder, with sagemaker_entry.py copied into it:   docker build -f sagemaker.Dockerfile .
FROM python:3.11-slim
WORKDIR /opt/program
COPY . .
RUN pip install --no-cache-dir .
# In exec form, and not through the SageMaker training toolkit: neither it nor a shell passes SIGTERM on.
ENTRYPOINT ["python", "sagemaker_entry.py"]
